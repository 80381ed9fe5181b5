import json
import time

import pytest

from tests.support.turns import pipeline, scripted
from toolaware import Tool
from toolaware.guards.redactor import Redactor

WORD = "Hn52wq77"
LONG = "aB3dE5gH7j" * 4
BOT = f"123456789:AA{LONG}"


def strip(value, **keywords):
    return Redactor(**keywords).vault().strip_secrets(value)


IN_ADDRESSES = [
    ("POST https://api.telegram.org/bot§/getUpdates 200", BOT),
    ("GET /file/bot§/photos/1.jpg", BOT.replace(":", "%3A")),
    ("https://§@github.com/acme/app.git", LONG),
    ("https://§:@example.com/v1", LONG),
    ("https://maps.example.com/find?q=1&key=§&page=2", LONG),
    ("https://hooks.slack.com/triggers/§", f"T1/2/{LONG}"),
    ("https://discord.com/api/v10/webhooks/§", f"123456789012345678/{LONG}"),
    ("https://acme.webhook.office.com/webhookb2/a/IncomingWebhook/§", f"{LONG}/b"),
    ("https://mainnet.infura.io/v3/§", LONG),
]
IN_TEXTS = [
    "app:§@tcp(db:3306)/shop",
    "jdbc:oracle:thin:scott/§@db:1521/x",
    "curl -u admin:§ https://example.com/health",
    "curl -sS -X POST https://example.com/?a=1&b=2 \\\n  -H 'A: b; c' \\\n  --user 'ada:§'",
    'curl -su "ada:§" x',
    "curl -uada:§ x",
    "curl https://example.com -u §:",
    "curl -u a:§ --proxy-user b:§ x",
    '["curl", "-u", "admin:§", "x"]',
    "command:\n- curl\n- -u\n- admin:§\n",
    "http -a ada:§ example.com",
    "mysql -h db -u root -p§ shop",
    "mysqldump -uroot -p'§' shop",
    "sshpass -p § ssh -p 2222 host",
    "docker login -u ada -p § registry.example.com",
    "redis-cli -h cache -a § ping",
    "sqlcmd -S db -U sa -P §",
    "smbclient //files/share -U ada%§",
    "ldapsearch -D cn=admin -w § -b dc=x",
    "keytool -list -storepass §",
    "htpasswd -bc users ada §",
    "openssl rsa -passin pass:§ -in k.pem",
    "aws configure set aws_secret_access_key §",
    "FROM x\nENV DB_PASSWORD §\n",
    "CREATE USER ada IDENTIFIED BY '§';",
    'HTTPBasicAuth("ada", "§")',
    "port 6379\nrequirepass §\n",
    "env:\n- name: HOST\n  value: db\n- name: DB_PASSWORD\n  value: §\n- name: PORT\n  value: 5432000\n",
    'env:\r\n  - name: "API_TOKEN"\r\n    value: "§"\r\n',
    "- value: db\n  name: HOST\n- value: §\n  name: DB_PASSWORD\n- value: eu-west-1\n  name: REGION",
    "- name: CLIENT_SECRET\n  value: |-\n    §\n",
    "password: >\n  §\n",
    "- name: Authorization\n  value: Bearer §\n",
    '[{"name":"DB_PASSWORD","value":"§"},{"name":"HOST","value":"db"}]',
    '{\n  "Name": "/shop/db/password",\n  "Type": "SecureString",\n  "Value": "§"\n}',
    "ParameterKey=DbPassword,ParameterValue=§",
    "EnvVar(name='API_KEY', value='§')",
    'env {\n  name  = "DB_PASSWORD"\n  value = "§"\n}',
    '<add key="SmtpPassword" value="§" />',
    "<name>db.password</name>\n<value>§</value>",
    "data:\n  url: §\nkind: Secret\nmetadata:\n  name: shop\n---\nkind: ConfigMap\ndata:\n  mode: fast\n",
    'kind: Secret\nstringData:\n  a: "§"\n  b: §\ntype: Opaque',
    '{"kind":"Secret","data":{"dsn":"§"},"type":"Opaque"}',
]


@pytest.mark.parametrize(("frame", "secret"), [*IN_ADDRESSES, *((frame, WORD) for frame in IN_TEXTS)])
@pytest.mark.parametrize("written", [str, json.dumps])
def test_a_secret_goes_by_its_place_and_its_surroundings_stay(frame, secret, written):
    assert strip(written(frame.replace("§", secret))) == written(frame.replace("§", "[SECRET_1]"))


@pytest.mark.parametrize(
    "shape",
    [
        lambda secret: {"env": [{"name": "DB_PASSWORD", "value": secret}, {"name": "HOST", "value": "db"}]},
        lambda secret: {"Name": "/shop/db/password", "Type": "SecureString", "Value": secret},
        lambda secret: {"kind": "Secret", "metadata": {"name": "shop"}, "data": {"dsn": secret}},
        lambda secret: {"args": ["--verbose", "--password", secret, "--token", "--port", "5432"]},
        lambda secret: ["redis-cli", "-a", secret, "ping"],
    ],
)
def test_so_it_does_in_data(shape):
    assert strip(shape(WORD)) == shape("[SECRET_1]")


@pytest.mark.parametrize(
    "value",
    [
        "docker run -u 1000:1000 -p 8080:80 app && curl localhost && sort -u a:b",
        "curl -u ada https://example.com:8443/",
        'curl -u "$USER:$PASS" x; curl -u ada:${TOKEN} x; curl -u ada:<password> x',
        "mysql -u root -p shop -P3306",
        "docker run --name mongo -p 27017:27017 mongo",
        "docker run --name mysql -p3306:3306 mysql",
        "docker login -u ada --password-stdin\nmkdir -p build",
        "After login run mkdir -p build, then gzip -9 it.",
        "find /var/lib/mysql -name x -print",
        "- name: DB_PASSWORD\n  valueFrom:\n    secretKeyRef:\n      name: db\n      key: password\n",
        "- name: HOST\n  value: db.internal\n- name: DB_PASSWORD\n  value: ${DB_PASSWORD}\n",
        "- name: MAX_TOKENS\n  value: 4096\n- name: USE_AUTH\n  value: true\n",
        '{"label": "Reset password", "value": "reset"}',
        "kind: ConfigMap\ndata:\n  mode: fast\n",
        "kind: SecretStore\ndata:\n  mode: fast\n",
        "https://example.com/issues?key=PROJ-12 and https://example.com/robot123456789/a",
        "Run config set api_key to store it.",
        {"kind": "ConfigMap", "data": {"mode": "fast"}},
        ["python", "-u", "a:b", "--max-tokens", "4096"],
    ],
)
def test_what_only_stands_near_such_a_place_stays(value):
    assert strip(value) == value


def test_an_allowed_name_keeps_its_value():
    text = f"- name: SHARE_TOKEN\n  value: {WORD}"
    assert strip(text, allow=["shareToken"]) == text != strip(text)


async def test_no_model_reads_them_in_a_result():
    log = f"curl -u admin:{WORD} https://api.telegram.org/bot{BOT}/getMe"
    llm = scripted(("read", {}))
    await pipeline(llm, [Tool("read", handler=lambda: log, read_only=True)]).run("Go")
    seen = "".join(call.text for call in llm.calls)
    assert ("curl -u admin:" in seen, WORD in seen, LONG in seen) == (True, False, False)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "piece",
    [
        *("curl -u ", "curl '", "sshpass -p a ", "name: key value: ", "auth('", "://a1", "a@b.co ssh -a "),
        *("kind: secret\ndata:\n", "kind: secret\ndata:\n \n\n\n", "kind: secret 'data': {", " -"),
    ],
)
def test_the_time_grows_in_step_with_the_text(piece):
    def seconds(times):
        started = time.thread_time()
        Redactor().redact(piece * times)
        return time.thread_time() - started

    assert seconds(20_000) < 30 * seconds(2_000) + 0.2
