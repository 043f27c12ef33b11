"""How a job ended."""

from dataclasses import asdict, dataclass, field
from typing import Any

from shoal.batch.messages import Work

_LISTED_ERRORS = 5


@dataclass
class Summary:
    """The counts and times that a job prints at its end."""

    output: str
    rows: int
    resumed: int = 0  # rows that earlier runs had finished
    errors: dict[str, int] = field(default_factory=dict)  # rows that failed, by code
    first_errors: list[str] = field(default_factory=list)
    # Of this run alone.
    work: Work = field(default_factory=Work)
    replicas_lost: int = 0
    startup_seconds: float = 0  # until the first replica had loaded
    seconds: float = 0  # from then until the output was whole

    @property
    def failed(self) -> int:
        return sum(self.errors.values())

    def note_error(self, code: str, message: str) -> None:
        self.errors[code] = self.errors.get(code, 0) + 1
        if len(self.first_errors) < _LISTED_ERRORS:
            self.first_errors.append(message)

    def as_json(self) -> dict[str, Any]:
        fields = asdict(self)
        counts = {"answered": self.rows - self.failed, "failed": self.failed}
        rates = {
            "rows_per_second": self._rate(self.rows - self.resumed),
            "output_tokens_per_second": self._rate(self.work.completion_tokens),
        }
        work = fields.pop("work")
        return {**counts, **fields, **work, **rates}

    def as_text(self) -> str:
        work, codes = self.work, ", ".join(f"{n:,} {code}" for code, n in self.errors.items())
        rows = {
            "Output": self.output,
            "Rows": f"{self.rows:,}: {self.rows - self.failed:,} answered, {self.failed:,} failed",
            "Resumed": self.resumed and f"{self.resumed:,} rows were already done",
            "Errors": "\n".join([codes, *self.first_errors]).strip(),
            "Replicas lost": self.replicas_lost,
        }
        if self.resumed < self.rows:
            counted = work.completion_tokens or work.prompt_tokens  # an embedding has no output
            kind = "output" if work.completion_tokens else "prompt"
            rows |= {
                "Prompt tokens": f"{work.prompt_tokens:,} ({work.cached_tokens:,} cached)",
                "Output tokens": f"{work.completion_tokens:,}",
                "Cut short": work.cut_short and f"{work.cut_short:,} answers, by --max-tokens",
                "Time": f"{self.seconds:.1f} s, after {self.startup_seconds:.1f} s to start",
                "Throughput": f"{self._rate(counted):,.1f} {kind} tokens/s",
            }
        lines = (f"{label:<15}{value}" for label, value in rows.items() if value)
        return "\n".join(line.replace("\n", "\n" + " " * 15) for line in lines)

    def _rate(self, amount: int) -> float:
        return amount / self.seconds if self.seconds else 0
