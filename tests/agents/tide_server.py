"""An MCP server on standard input and output, with one tool."""

import json
import sys

TOOL = {
    "name": "tide",
    "description": "Gives the next high water at a port, from the ALMANAC.",
    "inputSchema": {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]},
    "annotations": {"readOnlyHint": True},
}
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


def result_of(method, given):
    if method == "initialize":
        about = {"name": "sea", "version": "1"}
        return {"protocolVersion": given["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": about}
    if method == "tools/list":
        return {"tools": [TOOL]}
    if method == "tools/call":
        text = f"HIGH_WATER at {given['arguments']['port']} is at noon."
        return {"content": [{"type": "text", "text": text}, {"type": "image", "mimeType": "image/png", "data": PIXEL}]}
    return None


for line in sys.stdin:
    if "id" in (request := json.loads(line)):
        result = result_of(request["method"], request.get("params"))
        reply = {"error": {"code": -32601, "message": "no such method"}} if result is None else {"result": result}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
