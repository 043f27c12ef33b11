"""Rank the endings of a sentence by their likelihood, without generating anything."""

from shoal import LLM, SamplingParams

endings = ["cars", "fish", "books"]
sentences = [f"Salmon, trout and cod are all kinds of {ending}." for ending in endings]

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    results = llm.generate(sentences, SamplingParams(max_tokens=0, prompt_logprobs=0))

scores = {
    ending: sum(entry.logprob for entry in result.prompt_logprobs)
    for ending, result in zip(endings, results, strict=True)
}
for ending, score in scores.items():
    print(f"{ending:>6} {score:7.2f}")
print("Best:", max(scores, key=scores.get))
