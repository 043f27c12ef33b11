"""A worker's part in a weight update: it stages its shard, and then writes it in place."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import chain
from pathlib import Path

import torch

from shoal.engine.engine_spec import EngineSpec
from shoal.errors import ShoalError, first_line
from shoal.host import host_name
from shoal.kernels import Weight
from shoal.kernels.transfers import streaming_to
from shoal.models.decoder import Model
from shoal.models.files import weight_files
from shoal.models.layers.expert_map import ExpertMap
from shoal.models.loading.checkpoint import Checkpoint
from shoal.models.updates.dry_run import dry_run_slots, dry_run_vision_slots
from shoal.models.updates.named_tensors import HostTensor, untied_head
from shoal.models.updates.same_architecture import check_architecture
from shoal.models.updates.staging import StagedWeights

_WRITE_SECONDS = 0.5  # in one call, so that a long swap isn't taken for a hang

# A refusal is returned and not raised, since an exception in a worker ends its whole group.
Refusal = ShoalError


class WeightWriter:
    """Carries one update through on one worker. Until `write`, the model is untouched."""

    def __init__(self, spec: EngineSpec, model: Model) -> None:
        self._spec, self._model = spec, model
        self._staged = StagedWeights(model.matrices.slots)
        self._vision = StagedWeights(model.vision_slots)  # an update may leave the encoder out
        self._outcome, self._digest = Future[str | Refusal](), ""
        self._is_cancelled = False
        self._writes: Iterator[None] | None = None
        self._placement: dict[int, ExpertMap] = {}

    def read_folder(self, folder: Path, digesters: list[int]) -> None:
        """Stage it beside the steps. The workers whose indices are given also hash its files."""
        self._in_background(self._read(folder, self._spec.parallel.worker in digesters))

    def add(self, tensors: list[HostTensor]) -> Refusal | None:
        def stage() -> None:
            for tensor in tensors:
                self._staged.add(tensor.name, tensor.read)
                self._vision.add(tensor.name, tensor.read)

        return _attempt(stage)

    def check_added(self) -> None:
        self._in_background(self._dry_run())

    def outcome(self) -> str | Refusal | None:
        """None while it is staging. Then the files' digest, which is empty if it took none."""
        return self._outcome.result() if self._outcome.done() else None

    def cancel(self) -> None:
        self._is_cancelled = True

    @torch.inference_mode()  # the model may have been loaded in it
    def write(self) -> bool:
        """Some more of the weights. Returns whether any are left."""
        self._writes = self._writes or self._write_all()
        return any(True for _ in self._writes)

    @torch.inference_mode()
    def restore_placement(self) -> None:
        """Move the experts back to where the balancer had them. All workers call it together."""
        for layer, placement in sorted(self._placement.items()):
            if placement != self._model.spread[layer].map:
                self._model.spread[layer].move(placement)

    def _write_all(self) -> Iterator[None]:
        model, pieces = self._model, self._staged.pieces()
        weights = model.matrices.weights
        if model.vision and not self._vision.is_empty:
            pieces = chain(pieces, self._vision.pieces())
            weights, model.vision.is_updated = weights + model.vision.matrices.weights, True
        self._placement = {layer: each.reset_map() for layer, each in model.spread.items()}
        due = time.monotonic() + _WRITE_SECONDS
        for weight in weights:
            _clear(weight)
            if time.monotonic() > due:
                yield
                due = time.monotonic() + _WRITE_SECONDS
        while True:
            with streaming_to(self._spec.platform) as send:
                for tensors, write in pieces:
                    send(tensors, write)
                    if time.monotonic() > due:
                        break
                else:
                    return
            yield
            due = time.monotonic() + _WRITE_SECONDS

    def _in_background(self, work: Iterator[None]) -> None:
        def stage() -> None:
            for _ in work:
                if self._is_cancelled:
                    return

        def run() -> None:
            self._outcome.set_result(_attempt(stage) or self._digest)

        threading.Thread(target=run, name="weight staging", daemon=True).start()

    def _read(self, folder: Path, takes_digest: bool) -> Iterator[None]:
        spec, architecture = self._spec, self._spec.architecture
        if folder.is_file():
            raise ShoalError(f"{folder} is a file, but an update takes a checkpoint's folder")
        if not folder.is_dir():
            raise ShoalError(f"there is no folder {folder} on {host_name()}")
        if (folder / "config.json").exists():
            check_architecture(folder, architecture, spec.config.max_model_len)
        before, checkpoint = _file_states(folder), Checkpoint(folder)
        slots, spell = spec.meta_model.slots, spec.source.spell
        checkpoint.check(slots, architecture.unused_prefixes(spell), bool(architecture.scheme))
        self._check_vision(folder, checkpoint)
        if not spec.parallel.worker and architecture.config.tie_word_embeddings:
            is_held = any(spell("lm_head.weight") in slot.tensors for slot in slots)
            if not is_held and checkpoint.has_a_head_of_its_own(spell):
                raise untied_head(spell)
        with checkpoint.reading():
            for name, file in checkpoint.files.items():
                self._staged.add(name, partial(file.read, name))
                self._vision.add(name, partial(file.read, name))
                yield
        self._digest = checkpoint.digest if takes_digest else ""
        if _file_states(folder) != before:
            raise ShoalError(f"the files in {folder} changed while they were read")
        yield from self._dry_run()

    def _check_vision(self, folder: Path, checkpoint: Checkpoint) -> None:
        slots = self._spec.meta_model.model.vision_slots
        if any(name in checkpoint.files for slot in slots for name in slot.tensors):
            checkpoint.check_part(slots)
        elif self._model.vision and self._model.vision.is_updated:
            # A replica that restarts loads only the model and the newest folder.
            raise ShoalError(f"{folder} lacks the vision encoder, which an earlier update replaced")

    def _dry_run(self) -> Iterator[None]:
        spec, spare = self._spec, self._spec.config.redundant_experts
        slots = dry_run_slots(spec.architecture, spec.source, spec.parallel, spare)
        yield from self._staged.dry_run(slots)
        if (vision := spec.architecture.vision) and not self._vision.is_empty:
            slots = dry_run_vision_slots(vision, spec.source, spec.parallel)
            yield from self._vision.dry_run(slots)


def _clear(weight: Weight) -> None:
    """As it was before loading: the C++ kernels pack codes by setting bits."""
    weight.data.zero_()
    if weight.order is not None:
        weight.order.fill_(-1)


def _attempt(stage: Callable[[], None]) -> Refusal | None:
    try:
        stage()
    except ShoalError as error:
        return Refusal(str(error))
    except Exception as error:  # such as a file that can't be opened, or a lack of memory
        return Refusal(f"staging failed on {host_name()}: {first_line(error)}")
    return None


def _file_states(folder: Path) -> list[tuple[int, ...]]:
    states = [path.stat() for path in weight_files(folder) if path.exists()]
    return [(state.st_ino, state.st_size, state.st_mtime_ns) for state in states]
