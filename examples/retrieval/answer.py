"""Answer a question from documents: embed them, rerank the nearest, and chat about the best.

Start a server first, with `shoal serve --config configs/retrieval.yaml`.
"""

import os

import numpy as np
from openai import OpenAI

QUESTION = "When does the ferry to Skerry leave?"
DOCUMENTS = [
    "The fish market opens at six, and closes at noon.",
    "The ferry to Skerry leaves at 9:15 every morning.",
    "Tickets for the ferry are sold in the harbour office.",
    "The bus to the airport leaves at 7:40.",
    "Puffins nest on Skerry from April to August.",
]

url = os.environ.get("SHOAL_URL", "http://127.0.0.1:8000")
client = OpenAI(base_url=f"{url}/v1", api_key="unused")

embedded = client.embeddings.create(model="embedder", input=[QUESTION, *DOCUMENTS])
question, *vectors = (np.array(each.embedding) for each in embedded.data)
nearest = [DOCUMENTS[index] for index in np.argsort(-(vectors @ question))[:3]]

# OpenAI's client has no method for reranking, but can post to any route.
body = {"model": "reranker", "query": QUESTION, "documents": nearest, "top_n": 1}
[best] = client.post("/rerank", body=body, cast_to=object)["results"]
source = nearest[best["index"]]

messages = [{"role": "user", "content": f"{source}\n\n{QUESTION}"}]
reply = client.chat.completions.create(
    model="chat", messages=messages, temperature=0, max_tokens=40
)
print(f"Source: {source}\nAnswer: {reply.choices[0].message.content}")
