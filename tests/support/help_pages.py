"""A node's help page: what its schema says, and then any remarks that are written by hand."""

from support import ROOT

_REMARKS = "\n## Good to know\n"


def our_nodes(server):
    nodes = server.request("/object_info")
    return {key: info for key, info in nodes.items() if "TiledVideoVAE" in info["python_module"]}


def path_of(key):
    return ROOT / "web" / "docs" / f"{key}.md"


def page_for(key, info):
    inputs = info["input"]["required"] | info["input"].get("optional", {})
    # The editor's panel is narrow, and cuts off a table. It wraps a list.
    lines = [f"# {info['display_name']}", "", info["description"], "", "## Inputs", ""]
    lines += [f"- **{name}**: {options['tooltip']}" for name, (_, options) in inputs.items()]
    if info["output"]:
        outputs = zip(info["output_name"], info["output_tooltips"], strict=True)
        lines += ["", "## Outputs", "", *(f"- **{name}**: {tooltip}" for name, tooltip in outputs)]
    earlier = path_of(key).read_text() if path_of(key).exists() else ""
    return "\n".join(lines) + "\n" + "".join(earlier.partition(_REMARKS)[1:])
