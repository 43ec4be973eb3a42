"""Docker Compose from the host's own package manager."""

from __future__ import annotations

from muster.core.errors import HostError
from muster.fleet.node import Node
from muster.hosts.compose import find_compose
from muster.hosts.root import ADMIN_PATH
from muster.hosts.setup.changes import RootChange, StepPlan

# Docker's own repository has the first name; the distributions have the others.
_NAMES = "docker-compose-plugin docker-compose-v2 docker-compose"
# A package that would replace the host's engine with the distribution's is refused.
_APT = "DEBIAN_FRONTEND=noninteractive apt-get -qy -o DPkg::Lock::Timeout=120"
_APT_INSTALL = f"{_APT} install --no-remove --no-install-recommends"


def _first_of(install: str) -> str:
    return f'(for name in {_NAMES}; do {install} "$name" && exit; done; exit 1)'


_MANAGERS = {
    # One repository that is down need not be the one that has Compose.
    "apt-get": f"{{ {_APT} update || :; }} && {_first_of(_APT_INSTALL)}",
    "dnf": _first_of("dnf install -qy"),
    "yum": _first_of("yum install -qy"),
    "zypper": _first_of("zypper --non-interactive install"),
    "apk": "apk add docker-cli-compose",
    "pacman": "pacman -S --needed --noconfirm docker-compose",
}
_FIND = f'{ADMIN_PATH}; for p; do command -v "$p" >/dev/null && echo "$p"; done'


async def plan_compose(node: Node) -> StepPlan:
    if await find_compose(node):
        return StepPlan([])
    managers = (await node.run(["sh", "-c", _FIND, "sh", *_MANAGERS], 30)).out.split()
    if not managers:
        advice = f"Muster knows {', '.join(_MANAGERS)}. Install Compose by hand."
        raise HostError(node.name, "has no package manager that Muster knows", advice)
    trouble = "has the Compose package now, but neither `docker compose` nor docker-compose runs"
    what = f"Compose, with {managers[0]}"
    return StepPlan([RootChange(what, _MANAGERS[managers[0]], trouble=trouble)])
