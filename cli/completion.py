"""`agent-reach completion`."""

import click
from click.shell_completion import shell_complete


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def print_completion_script(context: click.Context, shell: str) -> None:
    """Print the script that completes commands and options.

    In ~/.bashrc: eval "$(agent-reach completion bash)"
    """
    shell_complete(context.find_root().command, {}, "agent-reach", "_AGENT_REACH_COMPLETE", f"{shell}_source")
