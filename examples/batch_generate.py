"""Answer several questions as one batch, in this process."""

from shoal import LLM, SamplingParams

countries = ["Japan", "Italy", "Kenya"]
chats = [[{"role": "user", "content": f"What is the capital of {name}?"}] for name in countries]

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    for result in llm.chat(chats, SamplingParams(max_tokens=32, temperature=0)):
        print(result.text)
