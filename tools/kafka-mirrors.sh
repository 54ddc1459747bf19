#!/bin/sh
# kmirror, in the spelling of KIP-1279: the action is an option, and may stand anywhere.
set -eu

usage() {
  cat <<'END'
Usage: kafka-mirrors.sh (--create | --add | --remove | --list | --describe) [OPTIONS]

Runs the kmirror command of the same name. Give --help with an action to see its options.
END
}

action=
help=
# Each argument is taken off the front, and put back at the end unless it is the action.
for argument do
  shift
  case $argument in
    --create | --add | --remove | --list | --describe)
      if [ -n "$action" ]; then
        echo "kafka-mirrors.sh: give one action, not both --$action and $argument" >&2
        exit 2
      fi
      action=${argument#--}
      continue
      ;;
    -h | --help) help=yes ;;
  esac
  set -- "$@" "$argument"
done

if [ -z "$action" ] && [ -n "$help" ]; then
  usage
  exit 0
elif [ -z "$action" ]; then
  usage >&2
  exit 2
fi

# This script may be reached through a link.
script=$(readlink -f "$0" 2>/dev/null) || script=$0
kmirror=${script%/*}/kmirror
[ -f "$kmirror" ] || kmirror=kmirror
kmirror=${KMIRROR:-$kmirror}
if ! command -v "$kmirror" >/dev/null; then
  echo "kafka-mirrors.sh: cannot find $kmirror; put kmirror beside this script or on PATH, or set KMIRROR" >&2
  exit 1
fi
exec "$kmirror" "$action" "$@"
