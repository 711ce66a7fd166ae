"""Post a workflow in API format to a running ComfyUI, follow its progress, and save what it makes.

python scripts/run_workflow.py example_workflows/api/1_demo.json

It needs aiohttp, which ComfyUI's Python has.
"""

import argparse
import asyncio
import json
import uuid
from pathlib import Path

import aiohttp


async def follow(socket: aiohttp.ClientWebSocketResponse, job: str) -> None:
    async for message in socket:
        if message.type != aiohttp.WSMsgType.TEXT:
            continue
        event = message.json()
        kind, data = event["type"], event["data"]
        if data.get("prompt_id") != job:
            continue
        if kind == "progress":
            print(f"\rnode {data['node']}: {data['value']} / {data['max']}   ", end="", flush=True)
        elif kind in ("execution_error", "execution_interrupted"):
            raise SystemExit(f"\n{data['node_type']} stopped: {data.get('exception_message', 'cancelled')}")
        elif kind == "executing" and data["node"] is None:  # sent once the history is written
            return
    raise SystemExit("\nComfyUI closed the connection.")


async def run(prompt: dict, server: str, folder: Path) -> None:
    client = uuid.uuid4().hex
    async with (
        aiohttp.ClientSession(server, timeout=aiohttp.ClientTimeout(total=None)) as http,
        http.ws_connect(f"/ws?clientId={client}", max_msg_size=0) as socket,
    ):
        answer = await (await http.post("/prompt", json={"prompt": prompt, "client_id": client})).json()
        if "prompt_id" not in answer:
            raise SystemExit(f"ComfyUI refused the workflow:\n{json.dumps(answer, indent=2)}")
        if answer["node_errors"]:
            print(f"Part of the workflow will not run:\n{json.dumps(answer['node_errors'], indent=2)}")
        job = answer["prompt_id"]
        await follow(socket, job)
        folder.mkdir(parents=True, exist_ok=True)
        for output in (await (await http.get(f"/history/{job}")).json())[job]["outputs"].values():
            print("", *output.get("text", []), sep="\n")
            shown = output.get("videos") or output.get(
                "images", []
            )  # beside a video, "images" is what the editor plays
            for file in [*shown, *output.get("latents", [])]:
                path = folder / Path(file["filename"]).name
                path.write_bytes(await (await http.get("/view", params=file, raise_for_status=True)).read())
                print(f"Saved {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workflow", type=Path)
    parser.add_argument("--server", default="http://127.0.0.1:8188")
    parser.add_argument("--output", type=Path, default=Path(), help="a folder (default: this one)")
    args = parser.parse_args()
    try:
        prompt = json.loads(args.workflow.read_bytes())
    except (OSError, ValueError) as error:
        raise SystemExit(f"{args.workflow} cannot be read as JSON: {error}") from error
    if not isinstance(prompt, dict) or "nodes" in prompt:
        raise SystemExit(f"{args.workflow} is not in API format. In the editor, use File > Export (API).")
    try:
        asyncio.run(run(prompt, args.server, args.output))
    except aiohttp.ClientError as error:
        raise SystemExit(f"No answer from ComfyUI at {args.server} ({error}). Start it, or set --server.") from error


if __name__ == "__main__":
    main()
