"""How a credential is known: by its name, by its shape, or by its place in an address or a header."""

import re
from collections.abc import Iterator

from pytest_llmperf.records.known_words import is_known, words_of

Span = tuple[int, int]

# What matches is dropped from a declaration, so a change makes baselines stale.
_ARGUMENT = re.compile(
    r"\b(secrets?|pass(word|wd|phrase)|pwd|cookies?|auth(orization)?|credentials?|bearer|jwt|signature|apikey"
    r"|access key|session id)\b|(?<!\b[be]os )(?<!\bpad )(?<!\bunk )(?<!\bcache )\b(token|key)$"
)
_VARIABLE = re.compile(
    r"secret|passw|\b(pass|pw|pat|creds?|dsn|webhook|salt)\b|(api|access|private) ?keys?\b"
    r"|(?<!\b[be]os )(?<!\bpad )(?<!\bunk )(?<!\bcache )\b(\w*token|key)\b(?! (ids?|limit|count|budget|len|length)\b)"
)
_FOLDERS = ("PWD", "OLDPWD")
# In each, the last group that matches is the credential.
_BY_SHAPE = [
    re.compile(each)
    for each in (
        # A token can be the user's name, the password, or a parameter of a signed link.
        r"://([^/\s]*)@",
        r"://[^\s?]{0,2000}\?([^\s`'\")]+)",
        r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*-----|\Z))",
        r"(?<![A-Za-z0-9])((?:hf|gsk|r8|npm|gh[pousr]|[sr]k_live|[sr]k_test)_[A-Za-z0-9]{20,}|github_pat_\w{20,})",
        r"(?<![\w-])((?:sk|xai|pplx|nvapi|glpat|pypi|xox[a-z])-(?=[\w-]*[A-Z\d])[\w-]{20,})",
        r"(?<![\w-])(A[KS]IA[A-Z\d]{16}|AIza[\w-]{35}|ya29\.[\w-]{20,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)",
    )
]
_HEADER = re.compile(
    r"(?i)\b(?:authorization|cookie)\\?['\"]?(?:: ?|=|(?<=['\"]), (?=b?['\"]))(?:b?\\?['\"])?([^'\"\n]+)"
    r"|\bbearer +((?![a-z]{1,15}\b)[\w.~+/=-]{6,})"
)
_NAMED = re.compile(
    r"""(?<![\w-])(?=(?P<name>[\w-]{2,60})\\?['"]?(?P<sign>[ ]?=(?!=)[ ]?|:(?!:)[ ]?|[ ])
    (?P<quote>b?\\?['"])?(?P<value>(?(quote)[^'"\n]{4,4000}|[^\s'",;&)}]{4,4000})))""",
    re.VERBOSE,
)
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=.~-]{12,}")


def names_an_argument(name: str) -> bool:
    return bool(_ARGUMENT.search(" ".join(words_of(name))))


def names_a_variable(name: str) -> bool:
    """Matches more names, such as `PGPASSWORD` and `OPENAI_KEY_2`, since a false match makes no baseline stale."""
    return name not in _FOLDERS and (names_an_argument(name) or bool(_VARIABLE.search(" ".join(words_of(name)))))


def by_shape(text: str) -> Iterator[Span]:
    for pattern in _BY_SHAPE:
        yield from (match.span(1) for match in pattern.finditer(text))


def by_label(text: str) -> Iterator[Span]:
    """In a header, or after a name, as in `password=...`, `"api_key": "..."` and `--token ...`."""
    yield from (match.span(match.lastindex or 0) for match in _HEADER.finditer(text))
    for match in _NAMED.finditer(text):
        name, value, sign = match["name"], match["value"], match["sign"].strip()
        if names_a_variable(name) and not is_known(value):
            is_setting = name.startswith("-") or sign == "=" or (sign and match["quote"])
            # "Unexpected token 'else'" and "password: required" are sentences.
            if _RANDOM.fullmatch(value) or (is_setting and name not in ("key", "token") and value[0] not in "-<"):
                yield match.span("value")
