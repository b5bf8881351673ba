"""A teacher's share of the device's memory."""

import pytest

from benchmarks.shapes import model_config
from horizon import TrainingArguments
from horizon.model.blueprint import Blueprint
from horizon.plan import Hardware, Plan, Planner
from horizon.plan.memory import WaveShape

GIB = 1 << 30
PLAN, SHAPE = Plan(24 * GIB, 4096, 4096, 4096, False, 1024, None), WaveShape(4096, 4096, 2048)


def planner(student, teacher=None):
    args = TrainingArguments(use_cpu=True, bf16=True, stage="distill" if teacher else "sft")
    config = teacher and model_config(teacher, layers=2)
    return Planner(Blueprint(model_config(student, layers=2), args, teacher=config), Hardware(24 * GIB, 128 * GIB, 16))


def test_the_students_head_has_the_teachers_head_states_and_logits_beside_it():
    alone, taught = (planner("qwen3-4b", name).memory for name in (None, "qwen3-14b"))
    least = 2 * (151936 * 5120 + 4096 * 5120 + 1024 * 151936)
    assert taught.device_bytes(PLAN, SHAPE, ["keep"] * 2) - alone.device_bytes(PLAN, SHAPE, ["keep"] * 2) > least
    assert taught.forward_bytes(PLAN, SHAPE) - alone.forward_bytes(PLAN, SHAPE) > least


@pytest.mark.parametrize("kept_units", [0, 3])
def test_the_teachers_pass_has_room_beside_what_the_student_keeps(kept_units):
    taught = planner("tiny", "qwen3-32b")
    plan = Plan(24 * GIB, 4096, 4096, 4096, False, 256, None, kept_units=kept_units)
    needed = taught.teacher.memory.forward_bytes(plan, SHAPE) + taught.memory.copies_bytes[kept_units]
    assert taught.memory.device_bytes(plan, SHAPE, ["keep"] * 2) == needed
