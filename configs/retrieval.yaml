# shoal serve --config configs/retrieval.yaml
# A model that chats, one that embeds and one that reranks, for examples/retrieval/answer.py.
models:
  - model: HuggingFaceTB/SmolLM2-135M-Instruct
    served_model_name: chat
  - model: sentence-transformers/all-MiniLM-L6-v2
    served_model_name: embedder
  - model: cross-encoder/ms-marco-MiniLM-L6-v2
    served_model_name: reranker
