package main

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"
)

const usage = `usage: WORK --name-server ADDR --topic TOPIC [--size BYTES] [--warmup-secs S] [--round-secs S] [--threads N]
       [--body FILE] [--shape bare|app] [--compress true]
  send    [--mode async|sync|oneway|batch|ordered] [--in-flight N] [--batch N] [--keys N] [--rate R]
  consume [--batch N] [--backlog N]
  latency --rate R`

// options is the command line. Each work takes the options that it supports; any left over are an error.
type options struct {
	work, nameServer, topic string
	size                    int
	warmup, round           time.Duration
	body                    []byte // Shared by all messages, so that the driver's own allocation stays out of the result.
	isApp, compresses       bool
	given                   map[string]string
}

func refuse(format string, arguments ...any) {
	fmt.Fprintf(os.Stderr, "%s\n%s\n", fmt.Sprintf(format, arguments...), usage)
	os.Exit(2)
}

func parseOptions(args []string) *options {
	if len(args)%2 == 0 {
		refuse("expected the work, then options with a value each")
	}
	o := &options{work: args[0], given: map[string]string{}}
	for i := 1; i < len(args); i += 2 {
		o.given[args[i]] = args[i+1]
	}
	o.nameServer = o.text("--name-server", "")
	o.topic = o.text("--topic", "")
	o.size = o.count("--size", 128)
	o.body = randomBody(o.size)
	if _, found := o.given["--body"]; found {
		var err error
		if o.body, err = os.ReadFile(o.text("--body", "")); err != nil {
			refuse("%v", err)
		}
	}
	o.isApp = o.text("--shape", "bare") == "app"
	o.compresses = o.text("--compress", "false") == "true"
	o.warmup = o.seconds("--warmup-secs", "2")
	o.round = o.seconds("--round-secs", "3")
	return o
}

// text takes an option, which is required if the fallback is empty.
func (o *options) text(name, fallback string) string {
	value, found := o.given[name]
	delete(o.given, name)
	if !found {
		value = fallback
	}
	if strings.TrimSpace(value) == "" {
		refuse("%s is required", name)
	}
	return value
}

func (o *options) count(name string, fallback int) int {
	if _, found := o.given[name]; !found {
		return fallback
	}
	text := o.text(name, "")
	value, err := strconv.Atoi(text)
	if err != nil || value < 1 || value > 999_999_999 {
		refuse("%s must be from 1 to 999999999, not '%s'", name, text)
	}
	return value
}

func (o *options) seconds(name, fallback string) time.Duration {
	text := o.text(name, fallback)
	value, err := time.ParseDuration(text + "s")
	if err != nil || strings.Trim(text, "0123456789.") != "" {
		refuse("%s must be a number of seconds, not '%s'", name, text)
	}
	return value
}

func (o *options) refuseTheRest() {
	for name := range o.given {
		refuse("not supported in this work or mode: %s", name)
	}
}
