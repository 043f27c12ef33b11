"""MMLU (Hendrycks et al., 2021), with its authors' prompt. On Hugging Face it is cais/mmlu."""

from shoal.tools.eval.benchmark import Benchmark

BENCHMARK = Benchmark(
    preamble="The following are multiple choice questions (with answers) about {subject}.",
    cue="Answer:",
    needs_header=False,
    not_subjects=("all", "auxiliary_train"),
)
