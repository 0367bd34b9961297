"""Rules for special functions."""

from __future__ import annotations

from lastbit._lowering.table import RULES, Rule
from lastbit._native import Builder, Term

# By operator, the core's name for it.
OF_ONE = {
    **{f"special_{name}": name for name in ("airy_ai", "spherical_bessel_j0", "i0e", "i1", "i1e")},
    **{f"special_{name}": name for name in ("erfcx", "ndtri", "log_ndtr")},
    **{f"special_bessel_{kind}": f"bessel_{kind}" for kind in ("j0", "j1", "y0", "y1")},
    **{f"special_modified_bessel_{kind}": kind for kind in ("i0", "i1", "k0", "k1")},
    **{f"special_scaled_modified_bessel_{kind}": f"{kind}e" for kind in ("k0", "k1")},
    "i0": "i0",
    "erfinv": "erfinv",
    "digamma": "polygamma",
}
POLYNOMIALS = {"chebyshev": ("t", "u", "v", "w"), "hermite": ("h", "he"), "laguerre": ("l",), "legendre": ("p",)}


def of_one(name: str) -> Rule:
    return lambda x, **_: x.special(name, 0)


def term(f: Builder, x: Term | float) -> Term:
    return x if isinstance(x, Term) else f.constant(x, [], False)


def polynomial(name: str, shifted: bool) -> Rule:
    return lambda f, x, n, **_: term(f, 2 * x - 1 if shifted else x).special(name, n)


RULES.update({operator: of_one(name) for operator, name in OF_ONE.items()})
for family, kinds in POLYNOMIALS.items():
    for kind in kinds:
        RULES[f"special_{family}_polynomial_{kind}"] = polynomial(f"{family}_{kind}", shifted=False)
for kind in POLYNOMIALS["chebyshev"]:
    RULES[f"special_shifted_chebyshev_polynomial_{kind}"] = polynomial(f"chebyshev_{kind}", shifted=True)
RULES.update(
    {
        "polygamma": lambda x, self, **_: self.special("polygamma", x),
        "special_zeta": lambda f, x, other, **_: term(f, x).special("zeta", other),
        "igamma": lambda x, other, **_: other.special("igamma", x),
        "igammac": lambda x, other, **_: other.special("igammac", x),
    }
)
