"""Errors as libraries word them. Each line is one cause, and what is in braces varies."""
# ruff: noqa: E501

import random
import string
import uuid

CAUSES = [
    *(f"GatewayError: answered {code} for order {{n}}" for code in (402, 404, 503)),
    *(f"RuntimeError: upstream {code} on {{request}}" for code in (500, 502, 504)),
    *(f"ApiError: Error code: {code} - request {{uuid}}" for code in (429, 529)),
    *(f"TwilioRestException: error {code}: cannot reach +1415{{big}}" for code in (21211, 21610)),
    *(f"CalledProcessError: Command '['convert', '{{path}}']' returned non-zero exit status {code}." for code in (1, 137)),
    *(f"Abort: HTTP{code} from {{ip}}" for code in (404, 503)),
    *(f"SMTPDataError: ({code}, b'Message {{uuid}} rejected')" for code in (451, 554)),
    *(f"KeyError: '{key}'" for key in ("email", "shipping_address")),
    *(f"AttributeError: 'NoneType' object has no attribute '{key}'" for key in ("id", "total")),
    *(f"CardError: Request {{request}}: declined with {why}" for why in ("expired_card", "lost_card")),
    *(f"{name}: {{uuid}}" for name in ("S3Error", "Http404", "Http500", "LookupError")),
    "InvalidRequestError: Request {request}: No such customer: 'cus_{n}'",
    "Abort: customer cus_{n} has no card",
    "Abort: token req_{letters} has expired",
    "Abort: order {n} is missing",
    "Abort: Customer {name} has left",
    "Abort: Vendor {name} has left",
    *(f"Abort: the bank answered {code} for {{person}} (order {{n}})" for code in (402, 503)),
    "PermissionError: user {word} may not sign in",
    "Abort: no customer named {person}",
    "Abort: no customer named nobody",
    "Abort: ### Error in {word}.{word} of the report",
    *(f"Abort: refused: {why}" for why in ("{uuid}", "RateLimited", "card_declined")),
    "Abort: order #{n} of {mail} is over by ${amount}",
    "Abort: coupon code {big} is unknown",
    "Abort: orders {list} are locked",
    "ValueError: invalid literal for int() with base 10: '{letters}'",
    "ValueError: '{name}' is not a valid Country",
    "ValueError: time data '{time}' does not match format '%d/%m/%Y'",
    "HTTPError: 503 Server Error: Service Unavailable for url: {url}",
    "HTTPError: 404 Client Error: Not Found for url: {url}",
    "HTTPStatusError: Client error '429 Too Many Requests' for url '{url}'",
    "ClientResponseError: 502, message='Bad Gateway', url='{url}'",
    "ConnectionError: HTTPSConnectionPool(host='api.example.com', port=443): Max retries exceeded with url: /v1/users/{letters}?page={n} (Caused by NewConnectionError('<urllib3.connection.HTTPSConnection object at 0x7f{hex}>: Failed to establish a new connection: [Errno 111] Connection refused'))",
    "ClientError: An error occurred (AccessDenied) when calling the PutObject operation: {hex}",
    "ClientError: An error occurred (SlowDown) when calling the PutObject operation: {hex}",
    'IntegrityError: (psycopg.errors.UniqueViolation) duplicate key value violates unique constraint "orders_pkey"\nDETAIL: Key (id)=({n}) exists.',
    'IntegrityError: (psycopg.errors.UniqueViolation) duplicate key value violates unique constraint "users_email_key"',
    'OperationalError: connection to server at "{ip}", port 5433 failed: password={letters}',
    "FileNotFoundError: [Errno 2] No such file or directory: '{path}'",
    "SMTPRecipientsRefused: {{'{mail}': (550, b'5.1.1 <{mail}>: Recipient address rejected')}}",
    "JSONDecodeError: Expecting value: line {n} column {n} (char {big})",
    "UnicodeDecodeError: 'utf-8' codec can't decode byte 0x{hex} in position {n}: invalid start byte",
    "TimeoutError: no answer from {ip}:{n} in {amount}s, at {time}",
    "TimeoutError",
    "Its parent, job {n}, is dead",
    "Fehler: Bestellung {n} für 100% (.*) [ungültig] \\ {mail}",
]  # fmt: skip


def worded(cause: str, dice: random.Random) -> str:
    def text(alphabet: str, length: int) -> str:
        return "".join(dice.choices(alphabet, k=length))

    def word() -> str:
        return text(string.ascii_lowercase, dice.randint(3, 9))

    return cause.format(
        n=dice.randint(1, 999),
        big=dice.randint(1_000, 9_999_999),
        amount=f"{dice.uniform(0, 2000):,.2f}",
        list=dice.sample(range(5_000), dice.randint(1, 5)),
        hex=text("0123456789abcdef", 12),
        uuid=uuid.UUID(int=dice.getrandbits(128)),
        letters=text(string.ascii_letters, 12),
        request="req_" + text(string.ascii_letters + string.digits, 14),
        name=f"{word().title()} {word().title()}",
        word=word(),
        person=dice.choice(["", "Émile ", "Mary-Jo O'Neil ", "李 "]) + word().title(),
        mail=f"{word()}.{word()}+tag@{word()}.example",
        ip=f"192.0.2.{dice.randint(1, 254)}",
        time=f"2030-01-{dice.randint(10, 28)}T10:{dice.randint(10, 59)}:07.123+00:00",
        path=f"/srv/{word()}/{word()}.png",
        url=f"https://api.example.com/v2/{word()}?id={dice.randint(1, 999)}",
    )
