"""Accuracies reported in the review version of the DisCo paper (Hsu, Mao and Wu)."""

from redcube.studies.disco.design import (
    COGENT,
    NSCL,
    ONEHOP,
    REF_LOW_BIAS,
    REF_MAIN,
    REF_UNBIASED,
    TBD,
)

TREATMENTS = ("base", "vae", "simclr", "disco", "disco-g")
_ACCURACY_ROWS = {
    (REF_UNBIASED, "test"): (0.7589, 0.7500, 0.7520, 0.7582, 0.7760),
    (REF_LOW_BIAS, "test"): (0.7931, 0.7993, 0.8036, 0.8363, 0.8191),
    (REF_MAIN, "test"): (0.9265, 0.9387, 0.9288, 0.9621, 0.9545),
    (REF_MAIN, "B"): (0.9251, 0.9362, 0.9257, 0.9616, 0.9510),
    (ONEHOP, "test"): (0.9270, 0.9228, 0.9261, 0.9469, 0.9311),
    (COGENT, "test"): (0.7859, 0.7868, 0.7926, 0.8004, 0.7979),
    (TBD, "test"): (0.8993, 0.9018, 0.9073, 0.9206, 0.9189),
    (TBD, "B"): (0.9027, 0.9025, 0.9077, 0.9197, 0.9145),
    (NSCL, "test"): (0.7622, 0.7572, 0.7739, 0.8024, 0.7820),
    (NSCL, "B"): (0.7633, 0.7589, 0.7758, 0.8027, 0.7793),
}

# Keyed by (column, treatment, metric). The metric `B` is accuracy on the unseen split.
ACCURACIES = {
    **{
        (column, treatment, key): value
        for (column, key), values in _ACCURACY_ROWS.items()
        for treatment, value in zip(TREATMENTS, values, strict=True)
    },
    (REF_MAIN, "disco", "test_by_val"): 0.9605,
    (REF_MAIN, "disco-g", "test_by_val"): 0.9508,
    (TBD, "disco", "test_by_val"): 0.9000,
    (TBD, "disco-g", "test_by_val"): 0.9020,
    (NSCL, "disco", "test_by_val"): 0.7887,
    (NSCL, "disco-g", "test_by_val"): 0.7780,
    (REF_MAIN, "disco-unfiltered", "test_by_last"): 0.6749,
}
ACCURACY_BY_PERCENTILE = {30: 0.9612, 35: 0.9616, 40: 0.9667, 45: 0.9643}

# Ref 0%: base, DisCo-S and DisCo-G.
ACCURACY_BY_OBJECT = {
    "red cube": (0.6794, 0.6589, 0.7658),
    "green cube": (0.6399, 0.638, 0.7173),
    "purple cube": (0.6478, 0.6478, 0.7676),
    "cyan cube": (0.6313, 0.6313, 0.6774),
    "gray cylinder": (0.6481, 0.6490, 0.6292),
    "blue cylinder": (0.6431, 0.6450, 0.5752),
    "brown cylinder": (0.6654, 0.6774, 0.6719),
    "yellow cylinder": (0.6385, 0.6459, 0.6106),
    "red sphere": (1.0, 0.994, 0.9859),
    "green sphere": (1.0, 0.9937, 0.9958),
    "purple sphere": (0.9958, 0.9958, 0.9917),
    "cyan sphere": (1.0, 1.0, 0.9981),
    "gray sphere": (0.9948, 0.9923, 0.9794),
    "blue sphere": (1.0, 1.0, 0.9961),
    "brown sphere": (1.0, 1.0, 0.9981),
    "yellow sphere": (1.0, 0.9980, 0.9940),
}
