"""Runs the programs in examples/ as their READMEs describe."""

import runpy
from pathlib import Path

from ruamel.yaml import YAML

from agent_reach.core.signing import new_secret
from agent_reach.devstack.keys import generate_key
from agent_reach.testing.stack import Stack

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


def load_example(script_path):
    return runpy.run_path(str(EXAMPLES_DIRECTORY / script_path))


def build_example_env(**extra_variables):
    keys = {name: generate_key("example") for name in ("PAYLOAD_KEY", "LINK_KEY", "REACH_API_KEY", "MANAGER_KEY")}
    return keys | {"REACH_WEBHOOK_SECRET": new_secret()} | extra_variables


def create_example_stack(example_name, env):
    return Stack(YAML(typ="safe").load(EXAMPLES_DIRECTORY / example_name / "reach.yaml"), env=env)
