// Command go-bench warms Apache's Go client up, then runs one measured round for each request on stdin.
package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"strings"
	"time"

	"github.com/apache/rocketmq-client-go/v2/rlog"
)

// work is what the driver measures. Its constructor only reads options, so bad ones fail before any I/O.
type work interface {
	start() error
	round(length time.Duration) (result, error)
}

func main() {
	log.SetFlags(0)
	o := parseOptions(os.Args[1:])
	var w work
	switch o.work {
	case "send":
		w = newSendWork(o)
	case "consume":
		w = newConsumeWork(o)
	case "latency":
		w = newLatencyWork(o)
	default:
		refuse("unknown work '%s'", o.work)
	}
	o.refuseTheRest()

	rlog.SetLogLevel("error")
	// Libraries print now and then, and stdout belongs to the results.
	results := json.NewEncoder(os.Stdout)
	os.Stdout = os.Stderr
	if err := serve(w, o, results); err != nil {
		log.Fatal(err)
	}
}

func serve(w work, o *options, results *json.Encoder) error {
	if err := w.start(); err != nil {
		return err
	}
	if o.warmup > 0 {
		if _, err := w.round(o.warmup); err != nil {
			return err
		}
	}
	if err := results.Encode(map[string]bool{"ready": true}); err != nil {
		return err
	}
	input := bufio.NewScanner(os.Stdin)
	for input.Scan() {
		if strings.TrimSpace(input.Text()) != "round" {
			return fmt.Errorf("expected 'round', got %q", input.Text())
		}
		r, err := w.round(o.round)
		if err != nil {
			return err
		}
		if r.PeakRSS, err = peakRSS(); err != nil {
			return err
		}
		if err := results.Encode(r); err != nil {
			return err
		}
	}
	return input.Err()
}
