"""Choosing how to run a step within the memory budgets, from models of its memory and its time."""

from horizon.plan.hardware import Hardware, detect_hardware
from horizon.plan.planner import Plan, Planner
from horizon.plan.workload import Workload

__all__ = ["Hardware", "Plan", "Planner", "Workload", "detect_hardware"]
