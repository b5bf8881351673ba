"""Reading a checkpoint back into the store.

Note [Checking while reading]
Checking a checkpoint before reading it would read it twice. Opening one therefore checks only the manifest, the
sizes and the small files, and the tensors are hashed on their way into the store. If they prove damaged the store
holds garbage, which does no harm at the start of a run: restoring an older checkpoint overwrites all of it.
"""

import errno
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
import xxhash

from horizon.checkpoint.manifest import MASTER_KINDS, STATE_FOLDER, WEIGHT_KIND, Manifest, describe
from horizon.checkpoint.writing import THREADS, state_slices, state_tensors
from horizon.errors import HorizonError, UsageError
from horizon.store import Store
from horizon.store.files import DamagedFileError, TensorFile, bytes_of, checksum_of, in_parallel

_ONLY_IF_SET = (
    *("added_tokens", "starting adapter", "use_rslora", "lora_modules_to_save", "layout of adapted experts"),
    *("teacher", "teacher_load_in_4bit", "load_in_4bit"),
)
"""The parts of an identity whose absence means that they were not used."""


class DamagedCheckpointError(UsageError):
    """A checkpoint with a file that is missing, unreadable or not as the manifest lists it."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"the checkpoint {path} is damaged ({cause}): use another one")
        self.path, self.cause = path, cause


Fallback = Callable[[DamagedCheckpointError], "Checkpoint"]


class Checkpoint:
    """A saved checkpoint-N folder, opened for reading. See Note [Checking while reading]."""

    def __init__(self, path: Path | str, fallback: Fallback | None = None) -> None:
        """`fallback` gives the checkpoint to restore instead, should this one prove damaged in `restore`."""
        self.path, self._fallback = Path(path), fallback
        with self._translating_errors():
            self._manifest = Manifest.read(self.path)
            for name, listed in self._manifest.files.items():
                size_bytes = (self.path / name).stat().st_size
                if size_bytes != listed["size_bytes"]:
                    raise DamagedFileError(f"{name} has {size_bytes:,} bytes of {listed['size_bytes']:,}")
                if not name.endswith(".safetensors"):
                    self._check_file(name)
        self.step = self._manifest.step
        self.run_state = self._manifest.run_state
        self.resumable = self._manifest.holds == "everything"

    def check_identity(self, identity: Mapping[str, str]) -> None:
        saved, identity = ({**dict.fromkeys(_ONLY_IF_SET, ""), **each} for each in (self._manifest.identity, identity))
        # Otherwise only names that both have are compared: a later release may add some.
        if changed := [name for name in identity if name in saved and identity[name] != saved[name]]:
            raise UsageError(
                f"the {' and the '.join(changed)} changed since {self.path} was saved: "
                f"undo that to resume, or start a new run in another output_dir"
            )

    def restore(self, store: Store) -> "Checkpoint":
        """Fill the whole store, which need not have been loaded, and return the checkpoint that it now holds.

        That is the fallback if this one proves damaged, so take the step and the run state from the result.
        """
        self._check_layout(store)
        try:
            self._read(store, masters_only=False)
        except DamagedCheckpointError as damage:
            if self._fallback is None:
                raise
            return self._fallback(damage).restore(store)
        store.steps.update(self._manifest.updates)
        return self

    def restore_weights(self, store: Store) -> None:
        """Set the masters alone. The files are checked first, so damage leaves the store as it was."""
        if self._manifest.holds == "model":
            raise UsageError(f"{self.path} was saved with save_only_model: load it as a model instead")
        self._check_layout(store)
        with self._translating_errors():
            in_parallel(self._check_file, self._tensor_files(), THREADS)
        self._read(store, masters_only=True)

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except DamagedFileError as error:
            raise DamagedCheckpointError(self.path, str(error)) from error
        except FileNotFoundError as error:
            raise DamagedCheckpointError(self.path, f"{Path(error.filename).name} is missing") from error
        except OSError as error:
            # Only EIO counts as damage. After other errors, such as a missing permission, the checkpoint may be fine.
            if error.errno == errno.EIO:
                raise DamagedCheckpointError(self.path, "the disk cannot read it") from error
            raise HorizonError(f"could not read the checkpoint {self.path}: {error.strerror}") from error

    def _check_file(self, name: str, checksum: str | None = None) -> None:
        """Reads the file, unless its `checksum` is known already."""
        if (checksum or checksum_of(self.path / name)) != self._manifest.files[name]["checksum"]:
            raise DamagedFileError(f"{name} does not match its checksum")

    def _check_layout(self, store: Store) -> None:
        saved, current = self._manifest.tensors, describe(store.layout)
        name = next((name for name in (*saved, *current) if saved.get(name) != current.get(name)), None)
        if name is None:
            return
        if name not in saved or name not in current or saved[name]["shape"] != current[name]["shape"]:
            raise UsageError(
                f"the model differs in {name} from the one in {self.path}: "
                f"resume with the model and the transformers version that saved it"
            )
        if saved[name]["dtype"] != current[name]["dtype"]:
            setting = f"bf16: {str(saved[name]['dtype'] == 'bfloat16').lower()}"
            raise UsageError(f"{self.path} was saved with {setting}: set {setting} to resume it")
        was = "trained" if saved[name]["trainable"] else "frozen"
        raise UsageError(f"{name} was {was} when {self.path} was saved: freeze the same parameters to resume it")

    def _tensor_files(self) -> list[str]:
        """The largest first, so that the threads finish together."""
        files = self._manifest.files
        names = [name for name in files if name.endswith(".safetensors")]
        return sorted(names, key=lambda name: -files[name]["size_bytes"])

    def _read(self, store: Store, masters_only: bool) -> None:
        def read_file(name: str) -> None:
            file = TensorFile(self.path / name)
            checksum = None if masters_only else file.start_checksum()
            try:
                if name.startswith(f"{STATE_FOLDER}/"):
                    self._read_state(file, store, checksum)
                else:
                    self._read_model(file, store, checksum)
            except (UsageError, KeyError):
                # A damaged header can look like another optimizer or another model, so rule out damage first.
                self._check_file(name)
                raise
            finally:
                file.close()
            if checksum is not None:
                self._check_file(name, checksum.hexdigest())

        with self._translating_errors():
            in_parallel(read_file, self._tensor_files(), THREADS)

    def _read_model(self, file: TensorFile, store: Store, checksum: xxhash.xxh3_64 | None) -> None:
        """Read the weights that only the exported model holds. Its other tensors are read just for the `checksum`."""
        destinations: dict[str, torch.Tensor] = {}
        for name, parts in self._manifest.verbatim.items():
            if parts[0] in file.tensors:
                sizes, weight = [file.tensors[part].size_bytes for part in parts], store.weight(name)
                if sum(sizes) != weight.nbytes:
                    raise DamagedFileError(f"{file.path.name} holds {parts[0]} in a wrong size")
                destinations.update(zip(parts, weight.view(-1).view(torch.uint8).split(sizes), strict=True))
        for name in file.tensors:
            if name in destinations:
                file.read_into(name, destinations[name], checksum=checksum)
            elif checksum is not None:
                for part in file.slices(name):
                    checksum.update(bytes_of(part))

    def _read_state(self, file: TensorFile, store: Store, checksum: xxhash.xxh3_64 | None) -> None:
        """Read one state file. Without a `checksum`, only the master weights are read."""
        for name, listed in itertools.groupby(file.tensors.values(), lambda tensor: tensor.name.partition("/")[2]):
            saved = {tensor.name.partition("/")[0]: tensor for tensor in listed}
            tensors = state_tensors(store, name)
            if name in self._manifest.verbatim:
                del tensors[WEIGHT_KIND]
            if checksum is None:
                saved = {kind: tensor for kind, tensor in saved.items() if kind in MASTER_KINDS}
                tensors = {kind: tensor for kind, tensor in tensors.items() if kind in MASTER_KINDS}
            if tensors != saved:
                raise UsageError(
                    f"{self.path} holds the state of another optimizer: "
                    f"set optim and offload.master_weights as they were when it was saved"
                )
            for kind, tensor in saved.items():
                start = 0
                for part in state_slices(store, name, kind, write=True):
                    file.read_into(tensor.name, part, start, checksum)
                    start += part.numel()
