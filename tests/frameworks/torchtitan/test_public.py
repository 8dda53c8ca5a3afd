"""The names that users import are those of public.txt."""

from release.public_check import check

from support.frameworks import results_on, two_tiers


def test_the_code_has_what_is_listed(site):
    two_tiers(site)
    program = """
        from release.public_code import names_in
        result = names_in("tierctl.integrations.torchtitan")
    """
    check("torchtitan", results_on(site, "a", program)[0])
