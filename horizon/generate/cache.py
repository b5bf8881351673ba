"""The cache of the rows that are being generated. Its tensors never move or change shape.

Note [One column]
The cache is a table of rows and columns, and every step writes all rows' new keys into one column. A row owns the
columns from its start up to that one, and an attention mask hides the rest. To the model this is an ordinary batch,
padded on the left, so windows, chunks and ALiBi are its own business. A new prompt is put just left of the column.
When the column reaches the table's edge, everything is moved left.
"""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from horizon.plan.generation import CacheSize

_STATES = ("conv_states", "recurrent_states")


def column_tensors(layer: Any) -> dict[str, Tensor]:
    """What a layer of transformers' own cache holds for each token, as [rows, columns, ...]."""
    held = {name: getattr(layer, name, None) for name in ("keys", "values", "indexer_keys")}
    return {
        name: tensor if name == "indexer_keys" else tensor.transpose(1, 2)
        for name, tensor in held.items()
        if tensor is not None
    }


def _position_tensors(layer: Any) -> dict[str, Tensor]:
    """The same for those that leave padding out, as [rows, positions, ...]. Newer indexers' keys are of this kind."""
    return getattr(layer, "compressed_states", {})


def _state_tensors(layer: Any) -> Iterator[Tensor]:
    """What it holds for each row: the states of convolutions and scans."""
    return (state for name in _STATES for state in getattr(layer, name, {}).values() if state is not None)


def size_of(sample: Cache) -> CacheSize:
    """From a cache that holds one token of one row."""
    by_layer = [
        sum(tensor.nbytes for tensor in (column_tensors(layer) | _position_tensors(layer)).values())
        for layer in sample.layers
    ]
    states = [sum(state.nbytes for state in _state_tensors(layer)) for layer in sample.layers]
    return CacheSize(sum(by_layer), max(by_layer), sum(states), max(states))


class RowCache(Cache):
    """A transformers cache of a fixed number of rows and columns, to which a step adds one token a row."""

    def __init__(self, sample: Cache, rows: int, width: int, device: torch.device) -> None:
        """It takes its layers' kinds and shapes from `sample`."""

        def table(tensor: Tensor) -> Tensor:
            zeros = tensor.new_zeros(rows, width, *tensor.shape[2:])
            torch._dynamo.maybe_mark_dynamic(zeros, [0, 1])
            return zeros

        super().__init__(layers=[_with_rows(layer, rows) for layer in sample.layers])
        self.rows, self.width = rows, width
        self.column = torch.zeros((), dtype=torch.int64, device=device)
        """Where the next step writes."""
        self._tables = [
            {name: table(tensor) for name, tensor in (column_tensors(layer) | _position_tensors(layer)).items()}
            for layer in sample.layers
        ]
        self._moving = [list(column_tensors(layer)) for layer in sample.layers]
        self._own_tables: dict[str, Tensor] | None = None

    def for_layer(self, index: int) -> "RowCache":
        """A view that never reads a layer's number, so that all blocks can share one compiled graph."""
        view = copy.copy(self)
        view._own_tables = self._tables[index]
        return view

    def place(self, prompts: Cache, sources: Tensor, rows: Tensor, column: int) -> None:
        """Copy the rows `sources` of a left-padded cache into `rows`, so that they end just before `column`."""
        for layer, own, tables in zip(prompts.layers, self.layers, self._tables, strict=True):
            for name, tensor in column_tensors(layer).items():
                tables[name][rows, column - tensor.shape[1] : column] = tensor[sources]
            for name, tensor in _position_tensors(layer).items():
                tables[name][rows, : tensor.shape[1]] = tensor[sources]
            for state, given in zip(_state_tensors(own), _state_tensors(layer), strict=True):
                state[rows] = given[sources]

    def move_left(self, columns: int) -> None:
        for tables, names in zip(self._tables, self._moving, strict=True):
            for name in names:
                tables[name][:, :-columns] = tables[name][:, columns:].clone()

    # What follows is called by the model.

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        tables = self._tables_of(layer_idx)
        keys = tables["keys"].index_copy_(1, self.column[None], key_states.transpose(1, 2))
        values = tables["values"].index_copy_(1, self.column[None], value_states.transpose(1, 2))
        return keys.transpose(1, 2), values.transpose(1, 2)

    def update_indexer(self, indexer_key_states: Tensor, layer_idx: int) -> Tensor:
        return self._tables_of(layer_idx)["indexer_keys"].index_copy_(1, self.column[None], indexer_key_states)

    def update_compressed_states(self, states: Tensor, layer_idx: int, counts: Tensor, query_length: int) -> Tensor:
        """`counts` has the number of each row's tokens up to each column. Its last but one is the new position."""
        table = self._tables_of(layer_idx)["indexer"]
        return table.index_put_((torch.arange(len(states), device=states.device), counts[:, -2]), states[:, 0])

    def get_query_offset(self, layer_idx: int = 0) -> Tensor:
        return self.column

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.width, 0

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The keys that the model gets besides the new one. It is told each row's position, and must not use this."""
        return self.width - 1

    @property
    def is_compileable(self) -> bool:
        """transformers then always builds the mask, without first reading values on the device."""
        return True

    def _tables_of(self, index: int) -> dict[str, Tensor]:
        return self._tables[index] if self._own_tables is None else self._own_tables


def _with_rows(layer: Any, rows: int) -> Any:
    """A copy of transformers' layer with states for so many rows. The model updates those in place."""
    layer = copy.copy(layer)
    for name in (name for name in _STATES if hasattr(layer, name)):
        states = getattr(layer, name).items()
        setattr(layer, name, {key: s if s is None else s.new_zeros(rows, *s.shape[1:]) for key, s in states})
    return layer
