"""How a model is kept in files: as its source is, with the grown tables and the untied head that a run may have."""

import dataclasses
from dataclasses import dataclass

from transformers import PreTrainedModel

from horizon.checkpoint.conversion import TensorMapping, file_name, store_names
from horizon.errors import UsageError
from horizon.model.token_tables import table_tensors
from horizon.store import Layout


@dataclass(frozen=True)
class FileForm:
    """The source's skeleton, and the mappings between a model's tensors and the files'."""

    skeleton: PreTrainedModel
    mappings: list[TensorMapping]

    def names(self, layout: Layout) -> dict[str, str]:
        """For each name in the state dict, the name in a store of this layout."""
        return {name: name if name in layout.entries else first for name, first in store_names(self.skeleton).items()}

    def untied(self, layout: Layout) -> dict[str, str]:
        """The tensors that the layout holds apart, each with the one that the source ties it to."""
        names = store_names(self.skeleton).items()
        return {name: first for name, first in names if name != first and name in layout.entries}

    def tables(self, layout: Layout) -> list[str]:
        """The store's tensors that have a row for each token."""
        names = self.names(layout)
        return list(dict.fromkeys(names[name] for name in table_tensors(self.skeleton)))

    def fitted_to(self, layout: Layout) -> "FileForm":
        """The form of an export."""
        names, mappings = self.names(layout), list(self.mappings)
        for pair in self.untied(layout).items():
            held = {name: mapping for mapping in mappings for name in mapping.shapes if name in pair}
            mappings += [self._copied(next(iter(held.values())), name) for name in pair if name not in held]
        for index, mapping in enumerate(mappings):
            shapes = {name: layout.entries[names[name]].spec.shape for name in mapping.shapes if name in names}
            if any(shape != mapping.shapes[name] for name, shape in shapes.items()):
                tensor = dataclasses.replace(self._only_tensor(mapping).tensors[0], shape=next(iter(shapes.values())))
                mappings[index] = TensorMapping((tensor,), shapes)
        return FileForm(self.skeleton, mappings)

    def _copied(self, mapping: TensorMapping, name: str) -> TensorMapping:
        """A mapping for the other name of a tied tensor. Its files may have the older names, or those in memory."""
        (tensor,), ((known, shape),) = self._only_tensor(mapping).tensors, mapping.shapes.items()
        skeleton = self.skeleton
        older = tensor.name == file_name(skeleton, known)
        return TensorMapping(
            (dataclasses.replace(tensor, name=file_name(skeleton, name) if older else name),), {name: shape}
        )

    @staticmethod
    def _only_tensor(mapping: TensorMapping) -> TensorMapping:
        if mapping.conversion is not None or len(mapping.tensors) > 1:
            raise UsageError(
                f"transformers rearranges {mapping.tensors[0].name} as it loads, so Horizon cannot resize or untie it: "
                f"do that in transformers, and train the result"
            )
        return mapping
