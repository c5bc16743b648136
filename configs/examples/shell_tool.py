"""An agent's shell tool. Try it with: python shell_tool.py 'ls' 'curl -sS https://example.com'"""

import subprocess
import sys

import pinfold


def shell_tool(box: pinfold.Sandbox, call_id: str, script: str) -> str:
    """Run the model's script, and give the text that goes back to the model."""
    try:
        result = box.run(
            ["bash", "-c", script],
            task=call_id,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=120,
            max_output=30_000,
        )
    except subprocess.TimeoutExpired:
        return "[timed out]"
    # Told of a block, a model stops retrying and can ask for what it needs.
    blocks = [f"[the sandbox blocked {it.kind} {it.target}: {it.reason or it.rule}]" for it in result.denials]
    return "\n".join([result.stdout.rstrip(), *blocks, f"[exit status {result.returncode}]"])


if __name__ == "__main__":
    with pinfold.Sandbox(on_ask=lambda question: input(f"{question.text} [y/N] ") == "y") as sandbox:
        for number, command in enumerate(sys.argv[1:], 1):
            print(shell_tool(sandbox, f"call-{number}", command))
