"""Brings LoRA adapters from their files to the workers' hosts, and from there to the device."""

from shoal.engine.engine_spec import EngineSpec
from shoal.engine.executor.uniproc import UniProcExecutor
from shoal.engine.lora_slots import LoraSlots
from shoal.engine.messages import LoraRequest
from shoal.engine.worker.worker import Worker
from shoal.errors import ShoalError

SPARE_ON_THE_HOST = 64  # adapters, beside those of lora_modules and of open requests
_READ_SECONDS = 120


class LoraManager:
    """Keeps adapters in the workers' host memory, and reads one again if it has been dropped."""

    def __init__(self, spec: EngineSpec, executor: UniProcExecutor) -> None:
        self._executor, self.slots = executor, LoraSlots(spec.config.lora_slot_count)
        self._on_the_host: dict[str, None] = {}  # least recently used first
        self.allowance = 0  # the seconds that the read under way may take, before it counts as hung
        self.configured: tuple[LoraRequest, ...] = ()
        for name, path in spec.config.lora_modules.items():
            self.configured += (self.load(name, path),)

    def load(self, name: str, path: str, digest: str | None = None) -> LoraRequest:
        """Raises `ShoalError` if the files don't fit the model, or haven't that digest."""
        if not self.slots.count:
            raise ShoalError("this model takes no adapters: start it with max_loras")
        self._drop_spare()
        self.allowance = _READ_SECONDS
        with self._executor.guard():
            found = self._executor.collective_rpc(Worker.read_lora, path, digest)
        self.allowance = 0
        problem = next((str(each) for each in found if isinstance(each, ShoalError)), None)
        if not problem and len(set(found)) > 1:
            problem = f"the model's hosts have different files in {path}"
        if problem:
            self._tell_workers()
            raise ShoalError(f"adapter {name!r}: {problem}")
        self._on_the_host[str(found[0])] = None
        return LoraRequest(name, path, str(found[0]))

    def prepare(self, lora: LoraRequest) -> None:
        """For a new request. It raises as `load` does."""
        if lora.digest not in self._on_the_host:
            self.load(lora.name, lora.path, lora.digest)
        self._on_the_host[lora.digest] = self._on_the_host.pop(lora.digest)

    def write_slots(self) -> None:
        """Before a step."""
        for slot, digest in list(self.slots.unwritten.items()):
            self._executor.broadcast(Worker.write_lora, slot, digest)
            del self.slots.unwritten[slot]

    def _drop_spare(self) -> None:
        """To leave room for one more."""
        kept = {*self.slots.wanted, *self.slots.unwritten.values()}
        kept |= {lora.digest for lora in self.configured}
        spare = [digest for digest in self._on_the_host if digest not in kept]
        if dropped := spare[: max(len(spare) + 1 - SPARE_ON_THE_HOST, 0)]:
            for digest in dropped:
                del self._on_the_host[digest]
            self._tell_workers()

    def _tell_workers(self) -> None:
        with self._executor.guard():
            self._executor.broadcast(Worker.keep_loras, set(self._on_the_host))
