"""A break in the network between the nodes of a batch job."""

from breaks import survives_a_break


def test_a_break_just_short_of_the_timeout_harms_nothing(site):
    survives_a_break(site, "n1", "n2", nodes=2, slurm={"options": ["--nodelist=n[1-2]"]})
