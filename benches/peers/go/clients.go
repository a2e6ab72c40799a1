package main

import (
	"context"
	"fmt"
	"math"
	"math/rand"
	"os"
	"strings"
	"time"

	"github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
)

const (
	sendTimeout = 10 * time.Second
	// Past this, something that should have happened never will.
	stall = 6 * sendTimeout
)

func randomBody(size int) []byte {
	body := make([]byte, size)
	rand.New(rand.NewSource(0)).Read(body)
	return body
}

// resolver replaces the client's default, which asks a public web server for name servers.
func resolver(o *options) primitive.NsResolver {
	return primitive.NewPassthroughResolver(strings.Split(o.nameServer, ";"))
}

func startProducer(o *options, selector producer.QueueSelector) (rocketmq.Producer, error) {
	threshold := math.MaxInt32
	if o.compresses {
		threshold = 4096
	}
	client, err := rocketmq.NewProducer(
		producer.WithNsResolver(resolver(o)),
		producer.WithGroupName("liftmq-bench-go"),
		producer.WithQueueSelector(selector),
		producer.WithSendMsgTimeout(sendTimeout),
		producer.WithCompressMsgBodyOverHowmuch(threshold),
	)
	if err != nil {
		return nil, err
	}
	return client, client.Start()
}

// startConsumer starts a concurrent consumer in a fresh group.
func startConsumer(
	o *options, threads, batch int, from consumer.ConsumeFromWhere, handle func([]*primitive.MessageExt),
) (rocketmq.PushConsumer, error) {
	name := fmt.Sprintf("liftmq-bench-go-%d-%d", os.Getpid(), time.Now().UnixNano())
	client, err := rocketmq.NewPushConsumer(
		consumer.WithNsResolver(resolver(o)),
		consumer.WithGroupName(name),
		consumer.WithInstance(name),
		consumer.WithConsumeFromWhere(from),
		consumer.WithConsumeGoroutineNums(threads),
		consumer.WithConsumeMessageBatchMaxSize(batch),
		// The client's largest; a stock broker caps it at 32.
		consumer.WithPullBatchSize(1024),
		// A queue over a threshold pauses for 50 ms. Its channel to the handlers bounds memory anyway.
		consumer.WithConsumeConcurrentlyMaxSpan(65_535),
		consumer.WithPullThresholdForQueue(65_535),
		consumer.WithPullThresholdForTopic(6_553_500),
	)
	if err != nil {
		return nil, err
	}
	err = client.Subscribe(o.topic, consumer.MessageSelector{},
		func(_ context.Context, messages ...*primitive.MessageExt) (consumer.ConsumeResult, error) {
			handle(messages)
			return consumer.ConsumeSuccess, nil
		})
	if err != nil {
		return nil, err
	}
	return client, client.Start()
}
