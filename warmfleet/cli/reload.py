"""SIGHUP has `serve` and `gateway` take their keys and their certificate again."""

import asyncio
import logging
import os
import signal
from typing import TYPE_CHECKING, NoReturn

from warmfleet.cli.options import OptionSources, flag_of
from warmfleet.cli.runtime import Interrupt
from warmfleet.core.errors import ConfigError
from warmfleet.core.options import GatewayOptions

if TYPE_CHECKING:
    from warmfleet.gateway.access import GatewayAccess

_log = logging.getLogger(__name__)


class Reloader:
    """Catches SIGHUP from the moment it is made. One that comes during start-up is kept for later.

    A terminal that closes sends SIGHUP too. That one stops the command, as SIGTERM does, so that
    no fleet is left holding its devices unseen. Under `nohup` the user has asked for it to stay.
    """

    def __init__(
        self, started: GatewayOptions, sources: OptionSources, interrupt: Interrupt
    ) -> None:
        self._started = started
        self._sources = sources
        self._interrupt = interrupt
        self._asked = asyncio.Event()
        is_under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        self._ends_with_terminal = _has_terminal() and not is_under_nohup
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._on_signal)

    async def run(self, access: "GatewayAccess") -> NoReturn:
        """Reloads after each signal, until it is cancelled. No failure of that ends the command."""
        while True:
            await self._asked.wait()
            self._asked.clear()
            try:
                await self._reload(access)
            except ConfigError as error:
                _log.error("Nothing was reloaded.", extra={"cause": str(error)})
            except Exception:
                _log.exception("The reload failed.")

    def _on_signal(self) -> None:
        if self._ends_with_terminal and not _has_terminal():
            self._interrupt.arrive()
        else:
            self._asked.set()

    async def _reload(self, access: "GatewayAccess") -> None:
        from warmfleet.gateway.access import RELOADED_OPTIONS

        in_file = await asyncio.to_thread(self._sources.read_file)
        options = self._sources.options_with(in_file)
        await access.reload(GatewayOptions.part_of(options))

        # Without this line, whoever took a key out of the file would believe it revoked.
        if kept := [flag_of(name) for name in options.key_names() if name in self._sources.given]:
            problem = (
                "Keys from a flag or a variable stay as they are, whatever a config file says."
            )
            _log.warning(problem, extra={"options": kept})
        changed = [name for name, value in options if value != getattr(self._started, name)]
        if stale := [flag_of(name) for name in changed if name not in RELOADED_OPTIONS]:
            _log.warning("Some changes need a restart.", extra={"options": stale})
        _log.info("Reloaded.", extra={"access": access.keyring.describe()})


def _has_terminal() -> bool:
    """Says whether this process has a controlling terminal, which it loses when that closes."""
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
