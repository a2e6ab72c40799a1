package main

import (
	"context"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
)

// sendWork is one producer, shared by all callers. A round ends when the last send has its answer.
type sendWork struct {
	*options
	mode    string
	threads int
	batch   int
	rate    int // Zero for as fast as the window allows.
	keys    []string
	window  chan struct{}
	lastKey atomic.Int64
	client  rocketmq.Producer
	// A flag, so that the callers need not read the clock for each message.
	running atomic.Bool
}

func newSendWork(o *options) *sendWork {
	w := &sendWork{
		options: o,
		mode:    o.text("--mode", "async"),
		threads: o.count("--threads", 1),
		batch:   1,
	}
	switch w.mode {
	case "sync", "oneway":
	case "async":
		w.window = make(chan struct{}, o.count("--in-flight", 256))
		w.rate = o.count("--rate", 0)
	case "batch":
		w.window = make(chan struct{}, o.count("--in-flight", 16))
		w.batch = o.count("--batch", 256)
	case "ordered":
		for i := range o.count("--keys", 1000) {
			w.keys = append(w.keys, fmt.Sprintf("key-%d", i))
		}
		if len(w.keys) < w.threads {
			refuse("--keys must be at least --threads")
		}
	default:
		refuse("--mode '%s' is not supported", w.mode)
	}
	return w
}

func (w *sendWork) start() (err error) {
	selector := producer.NewRoundRobinQueueSelector()
	if w.mode == "ordered" {
		selector = producer.NewHashQueueSelector()
	}
	w.client, err = startProducer(w.options, selector)
	return err
}

func (w *sendWork) round(length time.Duration) (result, error) {
	plan, err := newSchedule(w.rate, length)
	if err != nil {
		return result{}, err
	}
	timings := make(latencies, plan.messages)
	var outcomes tally
	var callers sync.WaitGroup
	w.running.Store(true)

	start := markNow()
	for caller := range w.threads {
		callers.Add(1)
		go func() {
			defer callers.Done()
			if w.rate == 0 {
				w.sendFlatOut(caller, &outcomes)
				return
			}
			plan.follow(start.clock, caller, w.threads, func(index int, due time.Duration) {
				w.sendWithCallback(w.callback(&outcomes, func() { timings.arrived(index, due) }))
			})
		}()
	}
	time.Sleep(length)
	w.running.Store(false)
	callers.Wait()
	w.drain()
	r := start.finish(outcomes.acknowledged.Load(), outcomes.failed.Load())
	r.percentiles = timings.percentiles()
	return r, nil
}

func (w *sendWork) sendFlatOut(caller int, outcomes *tally) {
	ctx := context.Background()
	done := w.callback(outcomes, func() {})
	for key := caller; w.running.Load(); {
		switch w.mode {
		case "sync":
			reply, err := w.client.SendSync(ctx, w.message())
			outcomes.answered(reply, err, 1)
		case "oneway":
			outcomes.answered(nil, w.client.SendOneWay(ctx, w.message()), 1)
		case "ordered":
			reply, err := w.client.SendSync(ctx, w.message().WithShardingKey(w.keys[key]))
			outcomes.answered(reply, err, 1)
			if key += w.threads; key >= len(w.keys) {
				key = caller
			}
		default:
			w.sendWithCallback(done)
		}
	}
}

type callback = func(context.Context, *primitive.SendResult, error)

func (w *sendWork) callback(outcomes *tally, onAcknowledged func()) callback {
	return func(_ context.Context, reply *primitive.SendResult, err error) {
		if outcomes.answered(reply, err, w.batch) {
			onAcknowledged()
		}
		<-w.window
	}
}

func (w *sendWork) sendWithCallback(done callback) {
	w.window <- struct{}{}
	messages := make([]*primitive.Message, w.batch)
	for i := range messages {
		messages[i] = w.message()
	}
	ctx := context.Background()
	if err := w.client.SendAsync(ctx, done, messages...); err != nil {
		done(ctx, nil, err)
	}
}

// drain waits until every send has its answer, which the client's timeout bounds.
func (w *sendWork) drain() {
	for range cap(w.window) {
		w.window <- struct{}{}
	}
	for range cap(w.window) {
		<-w.window
	}
}

// message avoids NewMessage, which allocates a property map that a batched message never uses.
func (w *sendWork) message() *primitive.Message {
	message := &primitive.Message{Topic: w.topic, Body: w.body}
	if w.isApp {
		message.WithProperties(map[string]string{
			primitive.PropertyTags: "paid",
			primitive.PropertyKeys: "order-" + strconv.FormatInt(1_000_000_000+w.lastKey.Add(1), 10),
			"traceparent":          "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01",
			"tenant":               "acme-retail",
			"content-type":         "application/json",
		})
	}
	return message
}
