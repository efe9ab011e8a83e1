#!/usr/bin/env bash
# Table 4: inference in the backbone and in the classifier. See --help.
exec "$(dirname "$0")/reproduce.sh" table4 "$@"
