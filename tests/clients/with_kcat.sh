#!/usr/bin/env bash
# The commands of README.md, with kcat.
set -euo pipefail

command=$1 topic=$2 options=()
for setting in "${@:3}"; do
    options+=(-X "$setting")
    [[ $setting != group.id=* ]] || options+=(-G "${setting#*=}")
done

# kcat tells of a rebalance among its messages: "% Group ...: assigned: TOPIC [0], TOPIC [1]".
rebalances() {
    sed -uE '/^% Group .*: (assigned|revoked):/!{w /dev/stderr
        d}; s/.*: (assigned|revoked):/\1/; s/ \[([0-9]+)\],?/:\1/g'
}

# With -E it outlives a broker that is down.
case $command in
consume) exec kcat "${options[@]}" -EZu -f 'record %t:%p %o %k %s\n' "$topic" 2> >(rebalances) ;;
produce) exec kcat "${options[@]}" -P -K ' ' -t "$topic" ;;
*) echo "there is no command $command" >&2 && exit 2 ;;
esac
