"""C-Eval (Huang et al., 2023), with its authors' prompt. On Hugging Face it is ceval/ceval-exam."""

from shoal.tools.eval.benchmark import Benchmark

BENCHMARK = Benchmark(
    preamble="以下是中国关于{subject}考试的单项选择题，请选出其中的正确答案。",  # noqa: RUF001
    cue="答案：",  # noqa: RUF001
    gap="",
    split="val",  # the original release has no answers for its test split
)
