"""Recall, false alarms and speed of the Redactor.

    python benchmarks/redaction.py DATA [--presidio PYTHON] [--ner]

DATA holds pii.jsonl (microsoft/presidio-research, MIT), and conversations_*.jsonl (tau-bench, MIT; BFCL,
Apache-2.0). In those, a secret is real if it is the value of one of the CREDENTIALS fields, which are
model-labelled; whatever else is hidden is a false secret.

A span counts as found when none of its characters
is left. A text is clean when it has no span of the six kinds below. Generated cases are seeded: random
valid numbers of every region that `phonenumbers` and `stdnum` know, in several spellings and sentences.
Speed is UTF-8 megabytes a second of CPU time, best of three, with a new Redactor each time and no text
repeated, so that the memo cannot help. `--presidio` names the Python of an environment that has
presidio-analyzer; its pattern recognisers get the same texts, and every result counts, whatever its score.
"""

import argparse
import ipaddress
import json
import random
import re
import string
import subprocess
import time
import uuid
from collections import Counter
from datetime import datetime, timedelta
from pathlib import Path

import phonenumbers
from stdnum import iban, luhn, numdb

from toolaware.guards.redactor import Redactor

KINDS = ["EMAIL_ADDRESS", "PHONE_NUMBER", "CREDIT_CARD", "IBAN_CODE", "US_SSN", "IP_ADDRESS"]
NAMES = ["PERSON", "GPE", "ORGANIZATION", "STREET_ADDRESS"]
CREDENTIALS = {"password", "access_token", "refresh_token", "client_secret"}
SENTENCES = ["{}", "It is {}.", "Use {} from now on", "Noted ({}), thanks", '{{"note": "new:\\n{}"}}']
ADVERSARIAL = [
    *(
        "a",
        "1",
        "1 ",
        "1.",
        "1-",
        "+1 ",
        "(1)",
        "a@",
        "@a.",
        "a@b.cd ",
        "::",
        "abcd:",
        "de89 ",
        "4111 ",
        "eyJ-",
    ),
    *(
        "sk-",
        "password=",
        'password="',
        "password ",
        "token is ",
        "://a:",
        "[A_1]",
        "\\",
        "Bearer ",
        "cookie: a=",
    ),
    *(
        "token=a(",
        "token=USDC,",
        'token:["a b",',
        "x_authorization=“",
        "密码：",
        "密码是a",
        "senha de ",
        "电话123456 ",
    ),
    "-----BEGIN " + "PRIVATE KEY-----",
]
PRESIDIO = """
import json, sys, time, tldextract
from presidio_analyzer import predefined_recognizers as p
tldextract.extract = tldextract.TLDExtract(suffix_list_urls=())  # its bundled list, not the network's
names = "Email", "Phone", "CreditCard", "Iban", "UsSsn", "Ip"
recognisers = [getattr(p, name + "Recognizer")() for name in names]
def find(text):
    return [(s.start, s.end) for r in recognisers for s in r.analyze(text, r.supported_entities, None)]
find("a@example.com +44 20 7946 0958")
answers = []
for texts in json.load(sys.stdin):
    start = time.process_time()
    answers.append(([find(text) for text in texts], time.process_time() - start))
json.dump(answers, sys.stdout)
"""


def digits(rng, count):
    return "".join(rng.choices(string.digits, k=count))


def in_fours(text, separator):
    return separator.join(re.findall(".{1,4}", text))


def phones(rng):
    formats = phonenumbers.PhoneNumberFormat
    for region in sorted(phonenumbers.SUPPORTED_REGIONS):
        for kind in (phonenumbers.PhoneNumberType.FIXED_LINE, phonenumbers.PhoneNumberType.MOBILE):
            if number := phonenumbers.example_number_for_type(region, kind):
                number.national_number += rng.randrange(1000) - number.national_number % 1000
                spelling = rng.choice([formats.E164, formats.INTERNATIONAL, formats.INTERNATIONAL])
                national = phonenumbers.format_number(number, formats.NATIONAL)
                yield "phone, +country", phonenumbers.format_number(number, spelling), SENTENCES
                yield "phone, national, cue", national, ["Phone: {}", "Call me on {} today", "tel. {}"]
                yield "phone, national, no cue", national, SENTENCES


def values(rng):
    yield from phones(rng)
    letters = string.ascii_uppercase
    alphabets = {"n": string.digits, "a": letters, "c": string.digits + letters}
    for _, country, _, properties, _ in numdb.get("iban").prefixes * 3:
        layout = re.findall(r"(\d+)!(\w)", properties["bban"])
        account = "".join("".join(rng.choices(alphabets[kind], k=int(count))) for count, kind in layout)
        number = country + iban.calc_check_digits(country + "00" + account) + account
        yield "IBAN", rng.choice([number, number.lower(), in_fours(number, " ")]), SENTENCES
    issuers = [
        ("4", 16),
        ("4", 13),
        ("4", 19),
        ("51", 16),
        ("2221", 16),
        ("37", 15),
        ("36", 14),
        ("6011", 16),
    ]
    issuers += [("3530", 16), ("62", 19), ("2200", 16), ("6759", 12), ("60", 16), ("5067", 16)]
    for _ in range(300):
        prefix, length = rng.choice(issuers)
        card = prefix + digits(rng, length - len(prefix) - 1)
        card += luhn.calc_check_digit(card)
        gap = rng.choice(["", " ", "-", "\xa0"])
        spelled = gap.join([card[:4], card[4:10], card[10:]]) if length in (14, 15) else in_fours(card, gap)
        yield "card", spelled, SENTENCES
        parts = f"{rng.randint(1, 665):03}", f"{rng.randint(1, 99):02}", f"{rng.randint(1, 9999):04}"
        yield "SSN", rng.choice("-- ").join(parts), SENTENCES
        short = ipaddress.IPv6Address(0x2001 << 112 | rng.getrandbits(32) << 80 | rng.getrandbits(16))
        addresses = ipaddress.IPv4Address(rng.getrandbits(32)), ipaddress.IPv6Address(rng.getrandbits(128))
        yield "IP", str(rng.choice([short, *addresses])), SENTENCES
        name = rng.choice(["ada", "José.Núñez", "o'brien", "a_b+tag", "иван", "MÜLLER", "li-na"])
        domain = rng.choice(["example.com", "mail.example.co.uk", "bücher.example", "пример.рф", "x-1.io"])
        yield "e-mail", f"{name}{digits(rng, rng.randrange(4))}@{domain}", SENTENCES


def harmless(rng):
    for _ in range(100):
        moment = datetime(2015, 1, 1) + timedelta(seconds=rng.randrange(500_000_000))
        for layout in ("%Y-%m-%d %H:%M", "%d.%m.%Y", "%m/%d/%y %H:%M", "%Y%m%d%H%M%S", "%FT%T.%f+02:00"):
            yield moment.strftime(layout)
        yield from (str(int(moment.timestamp() * scale)) for scale in (1, 1000, 1000_000))
        yield str(uuid.UUID(int=rng.getrandbits(128), version=4))
        yield f"{rng.getrandbits(160):040x}"[: rng.choice([7, 12, 40])]
        yield f"v{rng.randrange(30)}.{rng.randrange(30)}.{rng.randrange(300)}"
        yield from (f"${rng.uniform(1, 1e8):,.2f}", f"{rng.randrange(10**9):,} €".replace(",", " "))
        yield from (f"order {digits(rng, rng.randint(5, 11))}", f"INV-{moment.year}-{digits(rng, 6)}")
        yield f"{rng.uniform(-90, 90):+.6f}, {rng.uniform(-180, 180):+.6f}"


def generated(seed):
    rng, rows = random.Random(seed), []
    for kind, value, sentences in values(rng):
        before, after = rng.choice(sentences).format("\0").split("\0")
        span = {"type": kind, "start": len(before), "end": len(before + value)}
        rows.append({"text": before + value + after, "spans": [span]})
    return rows + [{"text": rng.choice(SENTENCES).format(value), "spans": []} for value in harmless(rng)]


def score(rows, findings, kinds):
    """{kind: "found/all"}, and the same for clean texts that were changed."""
    hits, totals = Counter(), Counter()
    for row, found in zip(rows, findings, strict=True):
        covered = {index for start, end, *_ in found for index in range(start, end)}
        spans = [span for span in row["spans"] if span["type"] in kinds]
        for span in spans:
            totals[span["type"]] += 1
            hits[span["type"]] += covered.issuperset(range(span["start"], span["end"]))
        if not spans:
            totals["clean texts changed"] += 1
            hits["clean texts changed"] += bool(found)
    order = [*kinds, "clean texts changed"]
    return {kind: f"{hits[kind]}/{totals[kind]} {hits[kind] / totals[kind]:6.1%}" for kind in order}


def fields(value, name=""):
    """Each leaf with the name of its field."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else ((name, item) for item in value):
            yield from fields(item, key)
    else:
        yield name, value


def secrets_in(values):
    """How many credentials are hidden, and how many other values: in the data, and in its JSON text."""
    counts = Counter()
    for value in values:
        strip, leaves = Redactor().vault().strip_secrets, list(fields(value))
        real = {str(leaf) for name, leaf in leaves if name in CREDENTIALS}
        for (_, leaf), (_, shown) in zip(leaves, fields(strip(value)), strict=True):
            kind = "real" if str(leaf) in real else "false"
            counts[kind] += 1
            counts[kind, "hidden"] += shown != leaf
        text = json.dumps(value)
        found = [text[span.start : span.end] for span in Redactor().find(text) if span.kind == "SECRET"]
        counts["text"] += sum(secret not in real for secret in found)
    return {
        "credentials hidden": f"{counts['real', 'hidden']}/{counts['real']}",
        "other values hidden": f"{counts['false', 'hidden']}/{counts['false']}",
        "false secrets in JSON text": str(counts["text"]),
    }


def conversations(paths):
    turns = [
        turn
        for path in paths
        for line in path.read_bytes().splitlines()
        for turn in json.loads(line)["turns"]
    ]
    calls = [call for turn in turns for call in turn["calls"]]
    return {
        f"{len(calls)} results": secrets_in(call["result"] for call in calls),
        "their arguments": secrets_in(call["arguments"] for call in calls),
        "replies": secrets_in(turn["reply"] for turn in turns if turn["reply"]),
    }


def megabytes(texts):
    return sum(len(text.encode()) for text in texts) / 1e6


def seconds(texts):
    times = []
    for _ in range(3):
        vault = Redactor().vault()
        start = time.process_time()
        for text in texts:
            vault.redact(text)
        times.append(time.process_time() - start)
    return min(times)


def corpora(rows, seed):
    rng = random.Random(seed)
    texts = list(dict.fromkeys(row["text"] for row in rows))
    clean = [row["text"] for row in rows if not any(span["type"] in KINDS for span in row["spans"])]

    def event():
        start = datetime(2027, 1, 1) + timedelta(minutes=rng.randrange(500_000))
        identifier, notes = str(uuid.UUID(int=rng.getrandbits(128))), rng.choice(clean)
        return {"id": identifier, "start": start.isoformat(), "notes": notes, "owner": "ada@example.com"}

    return {
        "data set, text by text": texts,
        "data set, as one text": ["\n".join(texts)],
        "prose, 8 KB texts": [" ".join(rng.sample(clean, 90)) for _ in range(20)],
        "JSON, 8 KB texts": [json.dumps([event() for _ in range(36)]) for _ in range(20)],
    }


def turn_seconds(speed):
    """Unlike the rates, this keeps one Redactor, as a pipeline does, so that field names are in its memo."""
    redactor, prompts = Redactor(), speed["prose, 8 KB texts"]
    start = time.process_time()
    for prompt in prompts:
        vault, turn = redactor.vault(), str(uuid.uuid4())
        vault.redact({"prompt": prompt})
        for index in range(25):
            vault.redact({"turn": turn, "step_id": f"s{index}", "tool_id": "calendar.listEvents", "ms": 1.5})
    return (time.process_time() - start) / len(prompts)


def table(title, columns):
    print(f"\n{title:28}" + "".join(f"{name:>20}" for name in columns))
    for row in next(iter(columns.values())):
        print(f"{row:28}" + "".join(f"{column[row]:>20}" for column in columns.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds pii.jsonl")
    parser.add_argument("--presidio", metavar="PYTHON", help="a Python that has presidio-analyzer")
    parser.add_argument("--ner", action="store_true", help="also measure NERDetector")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    if not (path := args.data / "pii.jsonl").is_file():
        parser.error(f"{path} does not exist")
    rows = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
    made, speed = generated(args.seed), corpora(rows, args.seed)
    made_kinds = list(dict.fromkeys(span["type"] for row in made for span in row["spans"]))
    batches = [[row["text"] for row in rows], [row["text"] for row in made], *speed.values()]

    findings = {"toolaware": [list(map(Redactor().find, texts)) for texts in batches[:2]]}
    times = {"toolaware": [seconds(texts) for texts in speed.values()]}
    if args.presidio:
        command = [args.presidio, "-c", PRESIDIO]
        answers = json.loads(subprocess.check_output(command, input=json.dumps(batches).encode()))
        findings["Presidio"] = [spans for spans, _ in answers[:2]]
        times["Presidio"] = [spent for _, spent in answers[2:]]
    table("pii.jsonl", {name: score(rows, found[0], KINDS) for name, found in findings.items()})
    table("generated", {name: score(made, found[1], made_kinds) for name, found in findings.items()})
    if paths := sorted(args.data.glob("conversations_*.jsonl")):
        table("conversations", conversations(paths))
    rates = {
        name: {title: f"{megabytes(speed[title]) / s:.2f}" for title, s in zip(speed, spent, strict=True)}
        for name, spent in times.items()
    }
    table("MB/s", rates)

    rate, growth = {}, {}
    for unit in ADVERSARIAL:
        small, large = ([unit * (size // len(unit))] for size in (10_000, 80_000))
        spent = seconds(large)
        rate[repr(unit)[:26]] = f"{megabytes(large) / spent:.2f}"
        growth[repr(unit)[:26]] = f"{spent / seconds(small):.1f}"
    table("adversarial: 80 KB of", {"MB/s": rate, "time for 8x input": growth})

    def secrets_seconds(count):
        tokens = [f"t0k-{index:06}" for index in range(count)]
        return seconds([[" ".join(tokens), [{"token": token} for token in tokens]]])

    print(
        f"\n8,000 learned secrets take {secrets_seconds(8000) / secrets_seconds(1000):.1f}x the time of 1,000"
    )
    print(f"a turn's audit (8 KB of new prose, 25 small dicts): {turn_seconds(speed) * 1000:.2f} ms")

    if args.ner:
        from toolaware.redaction import NERDetector

        redactor = Redactor(detectors=[NERDetector()])
        start = time.process_time()
        result = score(rows, list(map(redactor.find, batches[0])), NAMES)
        del result["clean texts changed"]
        result["CPU ms a text"] = f"{(time.process_time() - start) / len(rows) * 1000:.0f}"
        table("pii.jsonl", {"with NERDetector": result})


if __name__ == "__main__":
    main()
