"""The keys of other trainers, as tables: one file for each."""

from horizon.config.tools.axolotl import AXOLOTL
from horizon.config.tools.llama_factory import LLAMA_FACTORY
from horizon.config.tools.shared import SHARED
from horizon.config.tools.trl import TRL

# Conversions run in this order, so that the shared ones see what a tool's own have set.
TOOLS = (AXOLOTL, LLAMA_FACTORY, TRL, SHARED)
