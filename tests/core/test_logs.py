import json
import logging

from warmfleet.core.logs import JsonFormatter


def test_a_record_is_one_line_of_json_whatever_its_facts_hold():
    forged = 'x\n{"level": "error"}\x1b[2J'
    record = logging.makeLogRecord({"msg": "Done.", "levelname": "INFO", "request_id": forged})
    line = JsonFormatter(fleet="chat").format(record)
    assert line.isprintable()
    fields = json.loads(line)
    del fields["time"]
    assert fields == {"level": "info", "message": "Done.", "fleet": "chat", "request_id": forged}
