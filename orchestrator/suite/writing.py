"""Writes a suite's keys as YAML that reads back the same."""

import json
from collections.abc import Mapping

import yaml


def suite_text(keys: Mapping[str, object]) -> str:
    plain = json.loads(json.dumps(keys))  # so that no repeated value becomes an alias
    return yaml.dump(plain, sort_keys=False, allow_unicode=True, default_flow_style=None, width=160)
