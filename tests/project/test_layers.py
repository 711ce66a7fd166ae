"""Imports go in one direction."""

import ast
import collections
import graphlib
import re

from support import ROOT, shipped

# A module may import from its own layer and from those before it.
# A module belongs to the longest name that it starts with.
LAYERS = [
    "notices",
    "errors",
    "pixel_range",
    "descriptions",
    "disk",
    "tiling",
    "tiling.graph",
    "tiling.device",
    "tiling.kernels",
    "tiling.kernels.probing",
    "tiling.planning",
    "tiling.running",
    "measuring",
    "media",
    "media.latent_files",
    "media.reading",
    "media.writing",
    "vae.network",
    "vae.noise",
    "vae.weights",
    "vae.modules",
    "vae.families",
    "vae.files",
    "vae.sources",
    "vae.jobs",
    "vae",
    "vae.for_diffusers",
    "demo",
    "conversions",
    "nodes.host.jobs",
    "nodes.host",
    "nodes.host.reporting",
    "nodes.host.values",
    "nodes.host.vaes",
    "nodes.host.calls",
    "nodes.host.switch",
    "nodes",
    "commands",
    "cli",
    "public",
    "__main__",
]
MOST_MODULES = 16  # in one folder


def module_name(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


FILES = {module_name(file): file for file in shipped("*.py") if module_name(file) not in ("__init__", "tiling")}


def statements(file):
    """All its imports, also those inside functions and those for type checking."""
    return [
        each for each in ast.walk(ast.parse(file.read_text("utf-8"))) if isinstance(each, ast.Import | ast.ImportFrom)
    ]


def own_imports(file):
    for statement in statements(file):
        if isinstance(statement, ast.ImportFrom) and statement.level:
            package = file.relative_to(ROOT).parts[: -statement.level]
            base = ".".join([*package, *filter(None, [statement.module])])
            for alias in statement.names:
                inner = f"{base}.{alias.name}".lstrip(".")
                yield inner if inner in FILES else base


IMPORTS = {name: set(own_imports(file)) for name, file in FILES.items()}


def layer_of(module):
    return LAYERS.index(max((layer for layer in LAYERS if f"{module}.".startswith(f"{layer}.")), key=len))


def test_each_module_imports_only_from_its_layer_and_those_before_it():
    assert sum(map(len, IMPORTS.values())) > 500
    upward = [(name, other) for name in IMPORTS for other in IMPORTS[name] if layer_of(other) > layer_of(name)]
    assert upward == []


def test_no_folder_has_too_many_modules():
    files = [*shipped("*.py"), *(ROOT / "tests").rglob("*.py"), *(ROOT / "benchmarks").glob("*.py")]
    counts = collections.Counter(file.parent for file in files)
    assert {folder: count for folder, count in counts.items() if count > MOST_MODULES} == {}


def test_the_guide_names_every_folder():
    guide = (ROOT / "CONTRIBUTING.md").read_text("utf-8")
    layout = re.search(r"(?s)```text\n(.*?)```", guide)[1]
    assert len(layout.splitlines()) <= 45
    assert {file.parent.name for file in shipped("__init__.py") if file.parent != ROOT} <= set(
        re.findall(r"(\w+)/", layout)
    )


def test_there_is_no_cycle():
    graphlib.TopologicalSorter(IMPORTS).prepare()


def test_the_vae_knows_nothing_of_video_files_and_the_commands_nothing_of_the_nodes():
    def imported_by(folder):
        return {other for name in IMPORTS if name.startswith(folder) for other in IMPORTS[name]}

    assert {name for name in imported_by("vae") if name.startswith("media")} == {"media.latent_files.facts"}
    assert not any(name.startswith("nodes") for name in imported_by("commands") | imported_by("cli"))
    assert not any(name.startswith("tiling") for name in imported_by("media"))


def test_only_the_nodes_import_comfyui():
    """comfy_kitchen is a library of kernels, which runs without ComfyUI."""
    of_comfyui = re.compile(r"(from|import) (comfy(?!_kitchen)|execution|folder_paths|nodes|server)")
    importers = {
        name for name, file in FILES.items() for each in statements(file) if of_comfyui.match(ast.unparse(each))
    }
    assert {name.partition(".")[0] for name in importers} == {"nodes"}
