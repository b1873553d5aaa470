"""Named sets of tables."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedjax_lib.core.base import checks
from fedjax_lib.datasets.encoding import encode
from fedjax_lib.datasets.files import File, Publication, blaming_damage
from fedjax_lib.datasets.inputs import Columns
from fedjax_lib.datasets.records import Categories, Column, Records
from fedjax_lib.datasets.source import Source

ADULT = Publication(
    "adult",
    "https://archive.ics.uci.edu/ml/machine-learning-databases/adult/",
    {
        "adult.data": "5b00264637dbfec36bdeaab5676b0b309ff9eb788d63554ca0a249491c86603d",
        "adult.test": "a2a9044bc167a35b2361efbabec64e89d69ce82d9790d2980119aac5fd7e9c05",
    },
)
NSL_KDD = Publication(
    "nsl_kdd",
    "https://raw.githubusercontent.com/defcom17/NSL_KDD/master/",
    {
        "KDDTrain+_20Percent.txt": "7ea86479faab5ca2190b7f18b4982fb058ce5bf2b46e0e1017d0d9ef90f9c16e",
        "KDDTest+.txt": "fa46b0935342616aa83b7c2578db355b6a7aaabbc492248172c7a1e8b7ab8f84",
    },
)
_RENTALS = "bike+sharing+dataset.zip"
BIKE_SHARING = Publication("bike_sharing", "https://archive.ics.uci.edu/static/public/275/", {_RENTALS: None}, _RENTALS)

# A star marks a column of categories.
_ADULT_COLUMNS = """age workclass* fnlwgt education* education_num marital_status* occupation* relationship* race* sex*
    capital_gain capital_loss hours_per_week native_country* income*"""
_BIKE_COLUMNS = """instant dteday* season* yr mnth* hr* holiday weekday* workingday weathersit* temp atemp hum windspeed
    casual registered cnt"""
_KDD_COLUMNS = """duration protocol_type* service* flag* src_bytes dst_bytes land wrong_fragment urgent hot
    num_failed_logins logged_in num_compromised root_shell su_attempted num_root num_file_creations num_shells
    num_access_files num_outbound_cmds is_host_login is_guest_login count srv_count serror_rate srv_serror_rate
    rerror_rate srv_rerror_rate same_srv_rate diff_srv_rate srv_diff_host_rate dst_host_count dst_host_srv_count
    dst_host_same_srv_rate dst_host_diff_srv_rate dst_host_same_src_port_rate dst_host_srv_diff_host_rate
    dst_host_serror_rate dst_host_srv_serror_rate dst_host_rerror_rate dst_host_srv_rerror_rate attack* difficulty"""
_ATTACKS = {
    "normal": "normal",
    "dos": "apache2 back land mailbomb neptune pod processtable smurf teardrop udpstorm worm",
    "probe": "ipsweep mscan nmap portsweep saint satan",
    "r2l": "ftp_write guess_passwd httptunnel imap multihop named phf sendmail snmpgetattack snmpguess spy "
    "warezclient warezmaster xlock xsnoop",
    "u2r": "buffer_overflow loadmodule perl ps rootkit sqlattack xterm",
}


def adult(sensitive: str = "sex") -> Source:
    """48,842 census records, labelled by an income above $50,000 (Becker and Kohavi). "?" is a category of its own.

    Args:
        sensitive: The column that fills the field "sensitive". For "sex", 0 is female. It stays among the inputs.
    """
    checks.choice("sensitive", sensitive, [name[:-1] for name in _ADULT_COLUMNS.split()[:-1] if name.endswith("*")])
    columns, training_rows = _read(ADULT.read("adult.data", "adult.test"), _ADULT_COLUMNS)
    income = columns.pop("income").grouped(lambda name: name.rstrip("."))
    return encode(Records(Columns(columns), income, training_rows, None, {"sensitive": columns[sensitive]}, columns))


def nsl_kdd() -> Source:
    """Network connections, each normal or one of four kinds of attack (Tavallaee et al.).

    It is the published fifth of the training set, and the whole test set, which has attacks that training
    lacks. Numbers pass through log(1 + x), because byte counts span nine orders of magnitude.
    """
    files = NSL_KDD.read("KDDTrain+_20Percent.txt", "KDDTest+.txt")
    columns, training_rows = _read(files, _KDD_COLUMNS)
    kinds = {attack: kind for kind, attacks in _ATTACKS.items() for attack in attacks.split()}
    with blaming_damage(files[0].path):
        target = columns["attack"].grouped(kinds.__getitem__, order=tuple(_ATTACKS))
    inputs = {
        name: column if isinstance(column, Categories) else np.log1p(column)
        for name, column in columns.items()
        if name not in ("attack", "difficulty")
    }
    return encode(Records(Columns(inputs), target, training_rows, attributes=columns))


def bike_sharing() -> Source:
    """Bicycles rented in each of 17,379 hours, from the calendar and the weather (Fanaee-T and Gama): regression.

    Every fifth day is for testing. The target is standardised, so a loss of 1 is that of its mean.
    """
    columns, _ = _read(BIKE_SHARING.read("hour.csv"), _BIKE_COLUMNS)
    is_test = columns["dteday"].codes % 5 == 4
    columns = {name: column[np.argsort(is_test, kind="stable")] for name, column in columns.items()}
    inputs = {name: columns[name] for name in list(columns)[2:-3]}  # The last three are the target and its parts.
    return encode(Records(Columns(inputs), columns["cnt"], int(np.sum(~is_test)), attributes=inputs))


def _read(files: Sequence[File], columns: str) -> tuple[dict[str, Any], int]:
    """The columns of some files one after another, and the rows of the first."""
    import pyarrow as pa
    from pyarrow import csv

    from fedjax_lib.datasets.readers.cells import as_categories

    types = {name.rstrip("*"): pa.string() if name.endswith("*") else pa.float64() for name in columns.split()}
    tables = []
    for file in files:
        has_heading = file.content.startswith((b"|", next(iter(types)).encode()))
        options = csv.ReadOptions(column_names=list(types), skip_rows=int(has_heading))
        with blaming_damage(file.path):
            content = pa.BufferReader(file.content)
            tables.append(csv.read_csv(content, options, convert_options=csv.ConvertOptions(column_types=types)))

    def convert(cells: pa.ChunkedArray) -> Column:
        return as_categories(cells) if cells.type == pa.string() else cells.to_numpy()

    table = pa.concat_tables(tables)
    return {name: convert(table[name]) for name in types}, len(tables[0])
