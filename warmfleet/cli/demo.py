"""`warmfleet demo`: two workers, what reusing two long prefixes saves, and a miss explained."""

import contextlib
import statistics
import sys
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from warmfleet.cli.options import with_options
from warmfleet.cli.runtime import Interrupt, Progress, run
from warmfleet.core.logs import configure_logs
from warmfleet.core.options import FleetOptions, GatewayOptions
from warmfleet.core.tasks import first_of
from warmfleet.wire.advice import CacheAdvice

if TYPE_CHECKING:
    from warmfleet.client import AsyncClient

_LIBRARY = """You answer questions for the visitors of a town library. Use only these facts, and \
answer in one short sentence.

The library is at 14 Mill Street, next to the old bridge. It opens at 9 in the morning and shuts \
at 7 in the evening, from Monday to Saturday. It is closed on Sundays and on public holidays.
A library card is free for everyone who lives in the town. Bring proof of address to the front \
desk to get one. Children under twelve need a parent's signature. A lost card is replaced for two \
dollars.
You may borrow up to ten books at a time. You may keep a book for three weeks, and renew it twice \
unless someone else is waiting for it. Films and games may be kept for one week. There are no late \
fees, but you cannot borrow more while something is a month overdue.
The ground floor has novels, newspapers and the children's room. The first floor has science, \
history and travel. The second floor is a quiet study area with forty desks and twelve computers. \
Printing costs ten cents a page, and the wireless network is free.
Story hour for children is on Wednesday at 10. The chess club meets on Thursday at 5. The reading \
group meets on the first Saturday of each month. Meeting rooms can be booked at the front desk, \
for up to three hours. Drinks with a lid are welcome, but food is allowed only in the garden."""

_FERRY = """You answer questions for the passengers of a ferry. Use only these facts, and \
answer in one short sentence.

The ferry sails between the north harbour and the island every day of the year. The crossing takes \
forty minutes. The first ferry leaves the harbour at 6 in the morning, and the last one leaves the \
island at 10 at night. In summer there is a ferry every hour, and in winter every two hours.
An adult ticket costs twelve dollars. Children under six travel free. A car costs thirty dollars \
and must be booked a day ahead. Bicycles travel free. Tickets are sold online and at the kiosk on \
the pier, and are good for any sailing on the day that you choose.
Dogs are welcome on deck if they are on a lead. There is a lift between the decks, and the \
crew will help anyone who needs a wheelchair. Passengers may not stay in their cars during the \
crossing. Life jackets are under every seat.
The cafe on the upper deck sells coffee, soup and sandwiches, and takes only cards. In a storm the \
captain may cancel a sailing. Your ticket is then refunded in full, or moved to another day. Lost \
property is kept at the harbour office for thirty days. A bus to the village and the lighthouse \
meets every ferry, and leaves ten minutes after it arrives."""

_QUESTIONS = [
    (_LIBRARY, "Where is the library?"),
    (_FERRY, "How long does the crossing take?"),
    (_LIBRARY, "How many books may I borrow at a time?"),
    (_FERRY, "What does an adult ticket cost?"),
    (_LIBRARY, "When does the chess club meet?"),
    (_FERRY, "What does the cafe sell?"),
]
_STAMP = "The time is %H:%M:%S.\n"
_STAMPED_QUESTION = "When does the library open?"


@dataclass(frozen=True, slots=True)
class _Answer:
    """Holds an answer, and what the cache did for it."""

    question: str
    text: str
    prompt_tokens: int
    reused_tokens: int
    ttft_s: float
    advice: CacheAdvice | None

    @property
    def is_warm(self) -> bool:
        """Tells whether most of the prompt came from the cache."""
        return self.reused_tokens > self.prompt_tokens / 2


@with_options(FleetOptions)
def demo(
    stay: Annotated[
        bool | None,
        typer.Option(help="Keep serving the console until Ctrl-C. Unset: only in a terminal."),
    ] = None,
    *,
    options: FleetOptions,
) -> None:
    """Start two workers, show what they reuse of real prompts, and explain a miss."""
    if stay is None:
        stay = sys.stdin.isatty() and sys.stdout.isatty()
    defaults = {"workers": 2, "name": "demo", "log_level": "warning"}
    options = FleetOptions.parse(defaults | options.model_dump(exclude_unset=True))

    async def main(interrupt: Interrupt) -> None:
        from warmfleet.client import AsyncClient
        from warmfleet.fleet.launch import launch_fleet
        from warmfleet.gateway.server import open_gateway

        async with (
            launch_fleet(options, progress) as fleet,
            open_gateway(fleet, GatewayOptions(grpc_port=0, http_port=0)) as addresses,
            AsyncClient(addresses.grpc) as client,
        ):
            ready = (
                f"A controller and {options.workers} workers ({fleet.view.runner_description}) "
                f"were ready after {progress.elapsed_s:.1f} s."
            )
            progress(f"Asking {len(_QUESTIONS)} questions about two documents over gRPC")
            answers = [await _ask(client, document, question) for document, question in _QUESTIONS]
            stamped = await _ask(client, time.strftime(_STAMP) + _LIBRARY, _STAMPED_QUESTION)
            progress.close()
            _show_answers(ready, answers)
            _show_miss(stamped)
            print(f"\nThe console is at http://{addresses.http}/console", flush=True)
            if stay:
                print("Press Ctrl-C to stop the fleet.", flush=True)
                await first_of(interrupt.wait(), fleet.ending.wait())
            else:
                print("It stops with this command, unless you pass --stay.")

    configure_logs(options.log_level)
    with contextlib.closing(Progress()) as progress:
        run(main)


async def _ask(client: "AsyncClient", document: str, question: str) -> _Answer:
    """Asks a question about a document, and times the first token of the answer."""
    from warmfleet import Chunk, SamplingParams

    messages = [{"role": "system", "content": document}, {"role": "user", "content": question}]
    # With no key, only prompts that share a salt are compared, which measures a miss's cost.
    params = SamplingParams(temperature=0, max_tokens=32, cache_salt="demo")
    sent_at = time.perf_counter()
    chunks: list[Chunk] = []
    ttft_s = 0.0
    async for chunk in client.stream(messages, params):
        if not chunks:
            ttft_s = time.perf_counter() - sent_at
        chunks.append(chunk)
    usage = chunks[-1].usage
    assert usage is not None
    text = " ".join("".join(chunk.text for chunk in chunks).split())
    return _Answer(
        question=question,
        text=text,
        prompt_tokens=usage.prompt_tokens,
        reused_tokens=usage.cached_tokens,
        ttft_s=ttft_s,
        advice=chunks[-1].cache_advice,
    )


def _show_answers(ready: str, answers: list[_Answer]) -> None:
    """Prints the answers as a table, and compares the warm ones' speed with the cold ones'."""
    table = Table("question and answer", "cache", "tokens reused", "first token", show_lines=True)
    for answer in answers:
        table.add_row(
            Text.assemble((answer.question, "bold"), "\n", answer.text),
            Text("warm", "green") if answer.is_warm else Text("cold", "blue"),
            f"{answer.reused_tokens} of {answer.prompt_tokens}",
            f"{answer.ttft_s * 1000:.0f} ms",
        )
    console = Console()
    console.print(Text(ready), table)
    cold = [answer.ttft_s for answer in answers if not answer.is_warm]
    warm = [answer.ttft_s for answer in answers if answer.is_warm]
    if cold and warm:
        cold_s = statistics.mean(cold)
        warm_s = statistics.mean(warm)
        console.print(
            f"Time to first token: {cold_s * 1000:.0f} ms cold, {warm_s * 1000:.0f} ms warm "
            f"({cold_s / warm_s:.1f} times as fast).",
            highlight=False,
        )


def _show_miss(answer: _Answer) -> None:
    """Prints what a timestamp at the start of the prompt cost, and the advice that it got."""
    console = Console()
    reused = f"{answer.reused_tokens} of {answer.prompt_tokens} tokens were reused"
    console.print(Text(f"\nWith the time put before the library's facts, {reused}."))
    advice = answer.advice
    if advice:
        lost = f"{advice.where} {advice.kind} at token {advice.token}, {advice.lost_tokens} tokens"
        console.print(Text(f"The response's cache_advice: {lost} lost.", "bold"))
        console.print(Text(advice.message))
