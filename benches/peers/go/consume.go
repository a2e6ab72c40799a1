package main

import (
	"fmt"
	"math"
	"sync/atomic"
	"time"

	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
)

// consumeWork has a new group count the topic's messages from the first offset, each round.
type consumeWork struct {
	*options
	threads, batch int
	backlog        int64
}

func newConsumeWork(o *options) *consumeWork {
	return &consumeWork{o, o.count("--threads", 20), o.count("--batch", 32), int64(o.count("--backlog", math.MaxInt))}
}

func (w *consumeWork) start() error {
	return nil
}

func (w *consumeWork) round(length time.Duration) (result, error) {
	var counted atomic.Int64
	firstDelivery := make(chan mark, 1)
	backlogCounted := make(chan struct{})
	client, err := startConsumer(w.options, w.threads, w.batch, consumer.ConsumeFromFirstOffset,
		func(messages []*primitive.MessageExt) {
			for _, message := range messages {
				if w.isApp && (message.GetTags() == "" || message.GetKeys() == "" || message.GetProperty("tenant") == "") {
					panic("a message lacks its tag, key or property")
				}
			}
			after := counted.Add(int64(len(messages)))
			before := after - int64(len(messages))
			if before == 0 {
				firstDelivery <- markNow()
			}
			if before < w.backlog && after >= w.backlog {
				close(backlogCounted)
			}
		})
	if err != nil {
		return result{}, err
	}

	var start mark
	select {
	case start = <-firstDelivery:
	case <-time.After(stall):
		return result{}, fmt.Errorf("no message was delivered from %s", w.topic)
	}
	select {
	case <-backlogCounted:
	case <-time.After(start.clock + length - clock()):
	}
	r := start.finish(counted.Load(), 0)

	// Shutdown closes channels that a pull under way may still send on, which would panic.
	client.Suspend()
	awaitQuiet(&counted)
	return r, client.Shutdown()
}

func awaitQuiet(counted *atomic.Int64) {
	for seen := int64(-1); seen != counted.Load(); {
		seen = counted.Load()
		time.Sleep(200 * time.Millisecond)
	}
}
