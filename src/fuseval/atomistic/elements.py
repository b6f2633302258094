"""The periodic table's symbols, by atomic number."""

from typing import Any

SYMBOLS = """X H He Li Be B C N O F Ne Na Mg Al Si P S Cl Ar K Ca Sc Ti V Cr Mn Fe Co Ni Cu Zn Ga Ge As Se Br Kr Rb
Sr Y Zr Nb Mo Tc Ru Rh Pd Ag Cd In Sn Sb Te I Xe Cs Ba La Ce Pr Nd Pm Sm Eu Gd Tb Dy Ho Er Tm Yb Lu Hf Ta W Re Os Ir Pt
Au Hg Tl Pb Bi Po At Rn Fr Ra Ac Th Pa U Np Pu Am Cm Bk Cf Es Fm Md No Lr Rf Db Sg Bh Hs Mt Ds Rg Cn Nh Fl Mc Lv Ts
Og""".split()  # noqa: SIM905 - a list would take a page


def atomic_number(element: Any) -> int:
    """From a symbol or a number."""
    if isinstance(element, str) and not element.isdigit():
        if element not in SYMBOLS[1:]:
            raise ValueError(f"unknown chemical symbol {element!r}.")
        return SYMBOLS.index(element)
    if not 0 <= int(element) < len(SYMBOLS):
        raise ValueError(f"atomic number {element} is outside the periodic table, which ends at {len(SYMBOLS) - 1}.")
    return int(element)


def element_name(number: int) -> str:
    return f"{SYMBOLS[number]} (Z = {number})" if 0 < number < len(SYMBOLS) else f"atomic number {number}"
