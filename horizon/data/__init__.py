"""From the user's files and Python rows to the engine's batches."""

from horizon.data.loader import Loader, Step
from horizon.data.prepare import Data, prepare
from horizon.data.preview import preview
from horizon.data.prompt_loader import training_loader
from horizon.data.row import Row
from horizon.data.rowsets import Rows, RowStream

__all__ = ["Data", "Loader", "Row", "RowStream", "Rows", "Step", "prepare", "preview", "training_loader"]
