"""The English words that answer extraction depends on."""

from redcube.data.answers.normalize import NUMBER_NAMES
from redcube.worlds.clevr.lexicon import GENERIC_NOUNS, get_synonyms
from redcube.worlds.clevr.schema import SCHEMA


def _split_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _build_number_phrases() -> dict[tuple[str, ...], str]:
    names = NUMBER_NAMES.split()
    phrases: dict[tuple[str, ...], str] = {(name,): str(n) for n, name in enumerate(names)}
    tens_names = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
    for tens, tens_name in enumerate(tens_names, 2):
        phrases[tens_name,] = f"{tens}0"
        for units in range(1, 10):
            phrases[tens_name, names[units]] = f"{tens}{units}"
            phrases[tens_name, "-", names[units]] = f"{tens}{units}"
    return phrases


# Words that replies use for CLEVR's attribute values, beyond those of its questions.
REPLY_SYNONYMS = {
    "gray": ("grey", "silver"),
    "cyan": ("teal", "turquoise", "aqua", "light blue"),
    "purple": ("violet",),
    "yellow": ("gold", "golden"),
    "cube": ("box", "cubic", "cubical", "cuboid", "rectangular prism"),
    "sphere": ("spherical", "round"),
    "cylinder": ("cylindrical",),
    "rubber": ("plastic",),
    "large": ("huge",),
}
ATTRIBUTE_VALUE_BY_WORD = {
    word + suffix: value
    for value in SCHEMA.values
    for word in (*get_synonyms(value), *REPLY_SYNONYMS.get(value, ()))
    for suffix in ("", "es" if word.endswith("x") else "s")
} | {noun + suffix: "object" for noun in (*GENERIC_NOUNS, "item") for suffix in ("", "s")}
# Values that CLEVR lacks. A reply that names one beside a valid value names two.
OTHER_ATTRIBUTE_VALUES = {
    "color": _split_words("orange pink white black beige magenta maroon tan"),
    "shape": _split_words("cone pyramid torus triangle circle square rectangle"),
    "material": _split_words("wood wooden glass stone paper ceramic"),
    "size": _split_words("medium"),
}
NUMBER_PHRASES: dict[tuple[str, ...], str] = {
    **_build_number_phrases(),
    ("none",): "0",
    ("no",): "0",
    ("a", "single"): "1",
    **{(word,): word for word in ("dozen", "hundred", "thousand", "million")},
}
BOOLEAN_BY_WORD = dict.fromkeys(("yes", "true", "yeah", "yep", "correct"), "yes") | dict.fromkeys(
    ("no", "false", "nope", "incorrect"), "no"
)

SHAPES = frozenset(SCHEMA.attributes["shape"])
ATTRIBUTE_NAMES = frozenset(SCHEMA.attributes)
ARTICLES = _split_words("a an the")
DEFINITE_DETERMINERS = _split_words("the this that these those its")
COPULAS = _split_words("is are was were be it's that's there's")
PREPOSITIONS = _split_words(
    "of to behind beside near than as with from between above below under by against"
)
BEFORE_DESCRIPTIVE_OF = _split_words("made out shape shade form composed consists color colour")
FUNCTION_WORDS = (
    ARTICLES
    | DEFINITE_DETERMINERS
    | COPULAS
    | _split_words(
        "there it they i we you any do does did has have had can of to in on at as with and but "
        "so which what how many number also only just indeed see seen contain contains show shows "
        "image picture scene photo visible present given made color colour shape size material"
    )
)
INCOMPLETE_SENTENCE_ENDINGS = ARTICLES | _split_words(
    ", : ; ( and but or so of to in on at with is are its that which than because"
)

CLAUSE_BOUNDARIES = _split_words(
    ", ; : ( ) — – but so because since however although though while therefore thus hence"
)
NEGATIONS = _split_words("not no never cannot neither nor non without none absent missing unlikely")
UNCERTAINTY_WORDS = _split_words(
    "if whether unless cannot can't unable unsure unclear uncertain impossible hard "
    "difficult doubt determine tell know"
)
CONDITION_WORDS = _split_words("if unless otherwise")
BACKGROUND_WORDS = _split_words("background floor ground surface shadow")
CONFIDENCE_WORDS = _split_words("confidence probability certainty")
OPPOSITE_COMPARATIVES = {"more": "fewer", "fewer": "more", "greater": "less", "less": "greater"}
EXCLUSION_WORDS = _split_words("than least most except unlike instead besides")
REJECTION_WORDS = _split_words("wrong incorrect")
HEDGE_WORDS = _split_words("maybe perhaps possibly could might may alternatively")
ALTERNATIVE_WORDS = _split_words("or / | vs")
CONCLUSION_WORDS = _split_words(
    "so therefore thus hence consequently overall conclusion makes leaving ="
)
TOTAL_WORDS = _split_words("total altogether")
CORRECTION_WORDS = _split_words("wait actually correction oops")
FAILURE_WORDS = _split_words("sorry apologize error exception timeout traceback")
INSTRUCTION_VERBS = _split_words(
    "find list keep filter identify locate look check count determine examine select remove "
    "compare read analyze analyse consider start let let's next now"
)

# What may precede a short answer, and what may follow it.
SHORT_ANSWER_PREFIXES = ARTICLES | _split_words(
    "( [ { : - option probably clearly likely definitely exactly simply only just"
)
SHORT_ANSWER_TERMINATORS = _split_words(", ; : ( ) ] } - — – because since as which")
AFTER_INTERJECTION_NO = _split_words(
    "there it it's there's they the that this i and or yes no because since as not all both"
)

# Words that distinguish a count from another number.
BEFORE_COUNT = COPULAS | _split_words(
    "see count counted has have contains shows only exactly just total get gives leaves ="
)
BEFORE_ORDINAL = _split_words("step object item figure image picture option code row number #")
BEFORE_PRONOUN_ONE = DEFINITE_DETERMINERS | _split_words("which each other another no missed")
UNITS = _split_words(
    "% percent second seconds ms minutes pixels px times image images picture step steps way idea "
    "information answer moment"
)
