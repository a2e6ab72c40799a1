package main

import (
	"context"
	"encoding/binary"
	"errors"
	"math/rand"
	"slices"
	"sync/atomic"
	"time"

	"github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
)

// A body starts with its flight's id, its due time and its index.
const stampBytes = 8 + 8 + 4

// flight is the messages of one round. The id tells them from whatever else the topic holds.
type flight struct {
	id       uint64
	timings  latencies
	missing  atomic.Int64
	complete chan struct{}
}

func (f *flight) oneLess() {
	if f.missing.Add(-1) == 0 {
		close(f.complete)
	}
}

func (f *flight) await(limit time.Duration) bool {
	select {
	case <-f.complete:
		return true
	case <-time.After(limit):
		return false
	}
}

// queueCounter notes how many queues there are, which the producer tells only its selector.
type queueCounter struct {
	producer.QueueSelector
	queues int
}

func (c *queueCounter) Select(m *primitive.Message, queues []*primitive.MessageQueue, last string) *primitive.MessageQueue {
	c.queues = len(queues)
	return c.QueueSelector.Select(m, queues, last)
}

// latencyWork is a producer on a schedule and a push consumer, timed from when each send was due to
// its handler.
type latencyWork struct {
	*options
	rate, threads int
	body          []byte
	client        rocketmq.Producer
	current       atomic.Pointer[flight]
}

func newLatencyWork(o *options) *latencyWork {
	w := &latencyWork{options: o, rate: o.count("--rate", 0), threads: o.count("--threads", 20), body: randomBody(o.size)}
	if w.rate == 0 {
		refuse("--rate is required")
	}
	if o.size < stampBytes {
		refuse("--size must be at least %d", stampBytes)
	}
	return w
}

func (w *latencyWork) start() (err error) {
	selector := &queueCounter{QueueSelector: producer.NewRoundRobinQueueSelector()}
	if w.client, err = startProducer(w.options, selector); err != nil {
		return err
	}
	if err = w.probe(w.begin(1)); err != nil {
		return err
	}
	if _, err = startConsumer(w.options, w.threads, 1, consumer.ConsumeFromLastOffset, w.handle); err != nil {
		return err
	}
	// A probe for every queue, until one whole set arrives, shows that each is being read.
	for deadline := clock() + stall; clock() < deadline; {
		probes := w.begin(selector.queues)
		if err = w.probe(probes); err != nil || probes.await(time.Second) {
			return err
		}
	}
	return errors.New("the consumer did not get a probe from every queue")
}

func (w *latencyWork) probe(f *flight) error {
	for index := range f.timings {
		if _, err := w.client.SendSync(context.Background(), w.stamped(f, index, clock())); err != nil {
			return err
		}
	}
	return nil
}

func (w *latencyWork) round(length time.Duration) (result, error) {
	plan, err := newSchedule(w.rate, length)
	if err != nil {
		return result{}, err
	}
	f := w.begin(plan.messages)
	var sends tally

	start := markNow()
	plan.follow(start.clock, 0, 1, func(index int, due time.Duration) {
		done := func(_ context.Context, reply *primitive.SendResult, err error) {
			if !sends.answered(reply, err, 1) && f.timings.giveUp(index) {
				f.oneLess()
			}
		}
		ctx := context.Background()
		if err := w.client.SendAsync(ctx, done, w.stamped(f, index, due)); err != nil {
			done(ctx, nil, err)
		}
	})
	f.await(2 * sendTimeout)
	arrived := len(f.timings.arrivals())
	r := start.finish(int64(arrived), int64(plan.messages-arrived))
	r.percentiles = f.timings.percentiles()
	return r, nil
}

func (w *latencyWork) begin(messages int) *flight {
	f := &flight{id: rand.Uint64(), timings: make(latencies, messages), complete: make(chan struct{})}
	f.missing.Store(int64(messages))
	w.current.Store(f)
	return f
}

func (w *latencyWork) stamped(f *flight, index int, due time.Duration) *primitive.Message {
	body := slices.Clone(w.body)
	binary.BigEndian.PutUint64(body, f.id)
	binary.BigEndian.PutUint64(body[8:], uint64(due))
	binary.BigEndian.PutUint32(body[16:], uint32(index))
	return primitive.NewMessage(w.topic, body)
}

func (w *latencyWork) handle(messages []*primitive.MessageExt) {
	f, body := w.current.Load(), messages[0].Body
	if len(body) < stampBytes || binary.BigEndian.Uint64(body) != f.id {
		return
	}
	due, index := binary.BigEndian.Uint64(body[8:]), binary.BigEndian.Uint32(body[16:])
	if f.timings.arrived(int(index), time.Duration(due)) {
		f.oneLess()
	}
}
