"""Slow and broken links between the lab's machines, made with tc and nft inside their namespaces.

Rates are in Mbit/s. Only traffic between hosts is shaped by `slow_pair` and `cap_pairs`, so the
controller's ssh connections stay fast.
"""

import contextlib
import itertools
import time

# Large enough that a late timer on a busy machine loses no tokens, small beside any transfer.
_BURST = "burst 64k"


class Links:
    """Use it with `with`: leaving the block takes away all that it set."""

    def __init__(self, lab):
        self._lab = lab
        self._rates = {}  # by the sender's name, then the receiver's
        self._undo = contextlib.ExitStack()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._undo.close()
        self._rates = {}

    def slow_pair(self, one, other, mbit, both_ways=True):
        """What `one` sends to `other`, and back. It replaces an earlier rate for the pair."""
        self._set({(one, other): mbit} | ({(other, one): mbit} if both_ways else {}))

    def cap_pairs(self, mbit, names=None):
        """An even network: each pair of hosts gets this rate in each direction."""
        names = names or [host.name for host in self._lab.hosts]
        self._set(dict.fromkeys(itertools.permutations(names, 2), mbit))

    def slow_host(self, name, mbit, sending=True, receiving=True):
        """All that a machine (a host, or "ctl") sends and receives, as behind one slow cable."""
        if receiving:
            self._limit(self._lab.switch, f"{name}-eth0", mbit)
        if sending:
            assert name not in self._rates, f"{name} has shaped pairs already"
            self._limit(self._lab[name], "eth0", mbit)

    def second_rack(self, names, uplink_mbit):
        """Move these hosts to a switch of their own, joined to the first by one shared cable."""
        switch = self._lab.switch
        switch.sh(
            "ip link add br1 up type bridge; ip link add up0 type veth peer name up1;"
            "ip link set up0 up master br0; ip link set up1 up master br1;"
            + "".join(f"ip link set {name}-eth0 master br1;" for name in names)
        )
        back = "".join(f"ip link set {name}-eth0 master br0;" for name in names)
        self._undo.callback(switch.sh, back + "ip link del up0; ip link del br1")
        for end in ("up0", "up1"):
            self._limit(switch, end, uplink_mbit)

    def block_pair(self, one, other, how="drop"):
        """A firewall on each of the two against the other. `how` is "drop" or "reject"."""
        for name, peer in ((one, other), (other, one)):
            machine, table = self._lab[name], f"inet block_{peer}"
            machine.sh(
                f"nft add table {table};"
                f"nft add chain {table} in '{{ type filter hook input priority 0; }}';"
                f"nft add rule {table} in ip saddr {self._lab[peer].address} {how}"
            )
            self._undo.callback(machine.sh, f"nft delete table {table}")

    def interrupt(self, one, other, seconds):
        """Lose all packets between the two for so long. TCP then tries again after 3, 9 and 21
        seconds, so that a short break shows what a long one does to a connection."""
        ends = self._lab[one], self._lab[other]
        for machine, peer in (ends, ends[::-1]):
            machine.sh(f"ip route add {peer.address} dev eth0 rto_min 3s")
            self._undo.callback(machine.sh, f"ip route del {peer.address}")
        time.sleep(1)  # a connection takes that up with its next answer
        # The kernel ends the break, and so on time however busy the machine is.
        rules = f"""table inet interrupt {{
            set peer {{ type ipv4_addr; flags timeout;
                elements = {{ {ends[1].address} timeout {round(seconds * 1000)}ms }} }}
            chain in {{ type filter hook input priority 0; ip saddr @peer drop; }}
        }}"""
        ends[0].sh('nft -f - <<<"$RULES"', env={"RULES": rules})
        self._undo.callback(ends[0].sh, "nft delete table inet interrupt")

    @contextlib.contextmanager
    def resetting(self, one, other):
        """Meanwhile each of the two answers the other's TCP packets with a reset."""
        ends = self._lab[one], self._lab[other]
        for machine, peer in (ends, ends[::-1]):
            rules = f"""table inet resets {{
                chain in {{
                    type filter hook input priority 0
                    ip saddr {peer.address} tcp flags & rst == 0 reject with tcp reset
                }}
            }}"""
            machine.sh('nft -f - <<<"$RULES"', env={"RULES": rules})
        try:
            yield
        finally:
            for machine in ends:
                machine.sh("nft delete table inet resets")

    def _limit(self, machine, device, mbit):
        machine.sh(f"tc qdisc replace dev {device} root tbf rate {mbit}mbit {_BURST} latency 50ms")
        self._undo.callback(machine.sh, f"tc qdisc del dev {device} root", check=False)

    def _set(self, rates):
        commands = {}
        for (sender, receiver), mbit in rates.items():
            lines = commands.setdefault(sender, [])
            if sender not in self._rates:
                self._rates[sender] = {}
                lines.append("qdisc add dev eth0 root handle 1: htb")
                self._undo.callback(self._lab[sender].sh, "tc qdisc del dev eth0 root", check=False)
            known = self._rates[sender]
            new = receiver not in known
            known[receiver] = mbit
            flow = f"1:{list(known).index(receiver) + 1:x}"
            lines.append(
                f"class replace dev eth0 parent 1: classid {flow} htb rate {mbit}mbit "
                f"{_BURST} c{_BURST} quantum 60000"
            )
            if new:
                lines.append(
                    "filter add dev eth0 parent 1: protocol ip prio 1 u32 "
                    f"match ip dst {self._lab[receiver].address}/32 flowid {flow}"
                )
        for sender, lines in commands.items():
            self._lab[sender].sh("tc -batch - <<END\n" + "\n".join(lines) + "\nEND")
