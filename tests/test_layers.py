"""What import-linter, in `make lint`, does not check of the package's shape."""

import ast
import configparser
import subprocess
import sys
from collections import Counter
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions
from pathlib import Path

import scrapy_pushback

PACKAGE = Path(scrapy_pushback.__file__).parent


def name_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


TREES = {name_of(path): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def imports_of(tree):
    """Lazy and type-only imports count too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in TREES else node.module


def test_there_is_no_import_cycle():
    graph = {name: set(imports_of(tree)) & TREES.keys() for name, tree in TREES.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(TREES)


def test_no_two_classes_have_one_name():
    nodes = (node for tree in TREES.values() for node in ast.walk(tree))
    classes = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in classes.items() if count > 1] == []


def test_no_two_fields_of_a_requests_state_are_stored_under_one_key():
    calls = (n for tree in TREES.values() for n in ast.walk(tree) if isinstance(n, ast.Call))
    keys = [c.args[0].value for c in calls if ast.unparse(c.func).partition("[")[0] == "Field"]
    assert len(keys) == len(set(keys)) > 0


def test_every_package_that_is_imported_is_declared():
    config = configparser.ConfigParser()
    config.read(Path(__file__).parent.parent / "setup.cfg")
    extras = config["options.extras_require"]
    lists = [extras[name] for name in extras if name not in {"test", "lint"}]
    declared = " ".join([config["options"]["install_requires"], *lists]).lower().replace("_", "-")
    imported = {name.partition(".")[0] for tree in TREES.values() for name in imports_of(tree)}
    distributions = packages_distributions()
    for module in imported - sys.stdlib_module_names - {PACKAGE.name}:
        # Python 3.10 finds only the distributions that were built with setuptools.
        distribution = distributions.get(module, [module])[0]
        assert distribution.lower().replace("_", "-") in declared


def test_a_feature_that_is_off_is_not_imported():
    program = """
import sys
import scrapy_pushback.report.command
print(sum(name.startswith("scrapy_pushback.core") for name in sys.modules))

from scrapy import Spider
from scrapy.crawler import CrawlerProcess
process = CrawlerProcess({"ADDONS": {"scrapy_pushback.Addon": 100}, "LOG_ENABLED": False,
    "TELNETCONSOLE_ENABLED": False, "REMOTE_CONTROL_ENABLED": False})
process.crawl(Spider, name="idle")
process.start()
print(*{name.split(".")[2] for name in sys.modules if name.startswith("scrapy_pushback.features.")})
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.split() == ["0", "report"]
