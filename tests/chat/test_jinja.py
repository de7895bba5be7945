"""Our shortcuts render what transformers' sandbox renders, and refuse what it refuses."""

import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

from support.histories import agent_history
from support.templates import KINDS
from warmfleet.api.conversation import Conversation
from warmfleet.chat.jinja import compile_template

EXPRESSIONS = """m.role | m.absent | m.absent.deeper | m.items() | m.get('role') | m.get('a', 1)
| m.pop('role') | m.update(a=1) | m.clear() | m._hidden | m.__class__ | m.role.__class__
| m.role.strip('u') | m.role.split(sep='s') | m.role.upper() | m.role.strip.__self__
| '{0.__class__}'.format(m) | '{0[role]}'.format(m) | m.list.append(1) | loop.index0 | loop.last
| loop._iterator | loop.nextitem | ns.count | ns.held.role | ns.absent | ns._Namespace__attrs
| ns.format(m)"""


def outcome(compile_source, source, **variables):
    try:
        return compile_source(source).render(variables)
    except Exception as error:
        return type(error)


@pytest.mark.parametrize("expression", EXPRESSIONS.split("|"), ids=str.strip)
def test_an_expression_means_what_it_does_in_the_sandbox(expression):
    source = (
        "{% for m in messages %}"
        "{% set ns = namespace(count=1, held=m, format='{0.__class__}'.format) %}"
        f"{{{{ {expression} }}}}{{% endfor %}}"
    )
    ours, theirs = (
        outcome(each, source, messages=[{"role": "user", "items": 1, "_hidden": 2, "list": []}])
        for each in (compile_template, _compile_jinja_template)
    )
    assert ours == theirs


@pytest.mark.parametrize("kind", KINDS)
def test_a_template_writes_what_it_does_in_the_sandbox(kind):
    for history in map(agent_history, range(5)):
        variables = {"messages": Conversation.read(history.messages).for_template()}
        ours = outcome(compile_template, KINDS[kind], tools=history.tools, **variables)
        assert ours == outcome(
            _compile_jinja_template, KINDS[kind], tools=history.tools, **variables
        )
