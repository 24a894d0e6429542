"""Keeps a user's text as text in each format."""

import re

_GREEK = dict(
    zip(
        "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ",
        "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "  # noqa: SIM905
        "upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega".split(),
        strict=True,
    )
)
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # At the start of a row, these would be read as arguments of the \\ before it.
    | {character: f"{{{character}}}" for character in "[*"}
    | {character: f"$\\{name}$" for character, name in _GREEK.items()}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "±": r"$\pm$",
        "−": "$-$",
        "×": r"$\times$",
        "†": r"$\dagger$",
        "²": "$^2$",
        "‖": r"$\|$",
        "∇": r"$\nabla$",
    }
)


def one_line(text: str) -> str:
    return " ".join("".join(character if character.isprintable() else " " for character in text).split())


def latex(text: str) -> str:
    return re.sub(r"-(?=-)", "-{}", one_line(text).translate(_LATEX))


def markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", one_line(text))


def spreadsheet(text: str) -> str:
    """Quote a CSV cell with a leading apostrophe if a spreadsheet would run it as a formula."""
    text = one_line(text)
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


def plotted(text: str) -> str:
    """Escape dollars, between which matplotlib reads mathematics."""
    return one_line(text).replace("$", r"\$")
