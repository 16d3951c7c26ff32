"""transformers' own command, with qcompile imported: `python -m qcompile.integrations.transformers_cli serve DIR`.

Later releases load the model in a spawned process. Such a process imports the main module again, and with it qcompile,
which it would not do after `python -c`.
"""

from qcompile.system.transformers_private import run_command

if __name__ == "__main__":
    run_command()
