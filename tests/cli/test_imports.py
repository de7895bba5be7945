import subprocess
import sys


def test_commands_and_a_gateway_load_no_compiled_code():
    script = """if True:
        import sys
        import warmfleet.cli.main, warmfleet.cli.status, warmfleet.gateway.server
        print(*{"numba", "torch"} & set(sys.modules))
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []
