"""The recurrent state-space model of DreamerV3 (Hafner et al., 2023), and the policy that learns in it."""
