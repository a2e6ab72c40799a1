package main

import (
	"errors"
	"fmt"
	"log"
	"math"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/apache/rocketmq-client-go/v2/primitive"
)

type result struct {
	Acknowledged int64   `json:"acknowledged"`
	Failed       int64   `json:"failed"`
	Seconds      float64 `json:"seconds"`
	CPUSeconds   float64 `json:"cpu_seconds"`
	PeakRSS      int64   `json:"peak_rss_bytes"`
	*percentiles
}

type percentiles struct {
	P50  int64 `json:"p50_us"`
	P99  int64 `json:"p99_us"`
	P999 int64 `json:"p999_us"`
}

var processStart = time.Now()

// clock is monotonic and fits a message body.
func clock() time.Duration {
	return time.Since(processStart)
}

// mark is the clock and the process's CPU time at one moment.
type mark struct{ clock, cpu time.Duration }

func markNow() mark {
	var usage syscall.Rusage
	if err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage); err != nil {
		log.Fatal(err)
	}
	return mark{clock(), time.Duration(usage.Utime.Nano() + usage.Stime.Nano())}
}

// finish ends the round that began at this mark.
func (start mark) finish(acknowledged, failed int64) result {
	end := markNow()
	return result{
		Acknowledged: acknowledged,
		Failed:       failed,
		Seconds:      (end.clock - start.clock).Seconds(),
		CPUSeconds:   (end.cpu - start.cpu).Seconds(),
	}
}

// peakRSS reads /proc, because getrusage also counts whatever the process was before its exec.
func peakRSS() (int64, error) {
	status, err := os.ReadFile("/proc/self/status")
	if err != nil {
		return 0, err
	}
	_, rest, found := strings.Cut(string(status), "VmHWM:")
	if !found {
		return 0, errors.New("/proc/self/status has no VmHWM")
	}
	var kibibytes int64
	_, err = fmt.Sscan(rest, &kibibytes)
	return kibibytes * 1024, err
}

// tally counts a round's outcomes.
type tally struct{ acknowledged, failed atomic.Int64 }

// answered returns whether the send succeeded. A one-way send has no reply.
func (t *tally) answered(reply *primitive.SendResult, err error, messages int) bool {
	if err == nil && reply != nil && reply.Status != primitive.SendOK {
		err = fmt.Errorf("send status %d", reply.Status)
	}
	if err == nil {
		t.acknowledged.Add(int64(messages))
	} else if t.failed.Add(int64(messages)) == int64(messages) {
		log.Printf("first failure of the round: %v", err)
	}
	return err == nil
}

// latencies has one slot for each message of a schedule, so that a repeated delivery counts once.
type latencies []atomic.Int64

// arrived returns whether this was the message's first arrival.
func (l latencies) arrived(index int, due time.Duration) bool {
	return l[index].CompareAndSwap(0, int64(max(1, clock()-due)))
}

// giveUp returns whether the message was still awaited.
func (l latencies) giveUp(index int) bool {
	return l[index].CompareAndSwap(0, -1)
}

func (l latencies) arrivals() (all []int64) {
	for i := range l {
		if nanos := l[i].Load(); nanos > 0 {
			all = append(all, nanos)
		}
	}
	return all
}

func (l latencies) percentiles() *percentiles {
	sorted := l.arrivals()
	if len(sorted) == 0 {
		return nil
	}
	slices.Sort(sorted)
	micros := func(quantile float64) int64 {
		return sorted[int(math.Ceil(quantile*float64(len(sorted))))-1] / 1000
	}
	return &percentiles{micros(0.5), micros(0.99), micros(0.999)}
}
