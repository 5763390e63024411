"""The tiny models that every family is tested as.

A row is `name: (family, changes to its tiny config, ways to switch off one of its traits)`.
"""

from tests.models.rows import attention, classic, mixtures, recurrent

ROWS = {
    **classic.ROWS,
    **attention.ROWS,
    **mixtures.ROWS,
    **recurrent.ROWS,
}
