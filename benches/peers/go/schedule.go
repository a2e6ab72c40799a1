package main

import (
	"fmt"
	"math"
	"runtime"
	"syscall"
	"time"
)

const maxScheduled = 10_000_000

// schedule is due times at a fixed rate. A late sender catches up, so a stall shows in every message
// that it delays.
type schedule struct{ rate, messages int }

func newSchedule(rate int, length time.Duration) (schedule, error) {
	messages := math.Round(float64(rate) * length.Seconds())
	if messages > maxScheduled {
		return schedule{}, fmt.Errorf("a round at --rate holds at most %d messages", maxScheduled)
	}
	return schedule{rate, max(1, int(messages))}, nil
}

// follow sends the messages first, first+step and so on, each once it is due.
func (s schedule) follow(start time.Duration, first, step int, send func(index int, due time.Duration)) {
	for index := first; index < s.messages; index += step {
		due := start + time.Duration(index)*time.Second/time.Duration(s.rate)
		for wait := due - clock(); wait > 0; wait = due - clock() {
			pause(wait)
		}
		send(index, due)
		// The client writes on a new goroutine, which would otherwise wait behind this thread's pause.
		runtime.Gosched()
	}
}

// pause may end early. time.Sleep rounds short waits up to a millisecond, which would count as latency.
func pause(wait time.Duration) {
	length := syscall.NsecToTimespec(int64(wait))
	_ = syscall.Nanosleep(&length, nil)
}
